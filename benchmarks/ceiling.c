// Loops that saturate one core's arithmetic or its path to memory. Each returns the work it did.

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 14 };
#endif

// Hardware prefetchers keep more lines in flight over several streams than over one.
enum { STREAMS = 4 };

typedef float Vector __attribute__((vector_size(VECTOR_BYTES), aligned(4)));
#define UNROLL _Pragma("GCC unroll 32")

long multiply_add(Vector* data, long rounds) {
  Vector factor = data[CHAINS], sums[CHAINS];
  UNROLL for (int i = 0; i < CHAINS; ++i) sums[i] = data[i];
  for (long round = 0; round < rounds; ++round)
    UNROLL for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * factor + factor;
  UNROLL for (int i = 0; i < CHAINS; ++i) data[i] = sums[i];
  return 2 * rounds * CHAINS * (VECTOR_BYTES / sizeof(float));
}

long stream_read(Vector* data, long bytes) {
  const long length = bytes / VECTOR_BYTES / STREAMS;
  Vector sums[STREAMS] = {0};
  for (long at = 0; at < length; ++at)
    UNROLL for (int i = 0; i < STREAMS; ++i) sums[i] += data[i * length + at];
  UNROLL for (int i = 0; i < STREAMS; ++i) data[i] = sums[i];
  return bytes;
}

// Copies the first half over the second.
long stream_copy(Vector* data, long bytes) {
  const long length = bytes / VECTOR_BYTES / STREAMS / 2;
  for (long at = 0; at < length; ++at)
    UNROLL for (int i = 0; i < STREAMS; ++i) data[(STREAMS + i) * length + at] = data[i * length + at];
  return bytes;
}
