// The entry points of a saved model's library. Whoever includes this file goes on to define `tables`.
// It is built for the plainest CPU of its architecture, so that it can refuse one that lacks instructions.
#include <fcntl.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "saved/fuseline.h"
#include "saved/machine.h"
#include "saved/pool.h"
#include "saved/tables.h"

extern const Tables tables;

namespace {

static_assert(FUSELINE_ERROR_BYTES == SAVED_ERROR_BYTES && FUSELINE_MOST_DIMENSIONS == SAVED_MOST_DIMENSIONS);

constexpr i64 PAGE = 4096, HUGE_PAGE = 2 << 20;

__attribute__((format(printf, 3, 4))) int fail(int failure, char* error, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(error, FUSELINE_ERROR_BYTES, format, arguments);
  va_end(arguments);
  return failure;
}

i64 rounded_up(i64 size, i64 unit) { return (size + unit - 1) / unit * unit; }

// Addresses that start on a huge page.
struct Mapping {
  char *start, *aligned;
  i64 bytes;

  bool reserve(i64 wanted) {
    void* found = mmap(nullptr, wanted + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (found == MAP_FAILED) return false;
    start = (char*)found, aligned = (char*)rounded_up((i64)found, HUGE_PAGE), bytes = wanted;
    return true;
  }

  void release() {
    if (start) munmap(start, bytes + HUGE_PAGE);
    *this = {};
  }
};

// What one call in progress needs to itself.
struct Context {
  Pool pool;
  Mapping arena;  // then each thread's scratch
  i64 dense_bytes, calls_unneeded;

  // As in runtime/arena.py, it grows with room to spare, and shrinks once calls have long needed far less.
  bool provide(i64 dense, i64 scratch) {
    const bool fits = arena.start && dense <= dense_bytes && dense_bytes + scratch <= arena.bytes;
    calls_unneeded = arena.bytes > 3 * (dense + scratch) + ARENA_SPARE_BYTES ? calls_unneeded + 1 : 0;
    if (fits && calls_unneeded <= ARENA_PATIENCE) return true;
    dense_bytes = rounded_up(arena.start && !fits ? dense + dense / 2 : dense, PAGE), calls_unneeded = 0;
    arena.release();
    if (!arena.reserve(dense_bytes + scratch)) return false;
    madvise(arena.aligned, dense_bytes, MADV_HUGEPAGE);
    return true;
  }

  static void destroy(Context* context) {
    if (!context) return;
    context->pool.stop();
    context->arena.release();
    free(context);
  }
};

struct Model : fuseline_model {
  static constexpr i64 MOST_IDLE = 64;
  Mapping weights;
  Context* idle[MOST_IDLE];  // exchanged without a lock, which a fork might leave taken

  Context* take() {
    for (Context*& place : idle)
      if (Context* context = __atomic_exchange_n(&place, nullptr, __ATOMIC_ACQUIRE)) return context;
    void* memory = aligned_alloc(alignof(Context), sizeof(Context));
    return (Context*)(memory ? memset(memory, 0, sizeof(Context)) : nullptr);
  }

  void give_back(Context* context) {
    for (Context*& place : idle)
      if (Context* none = nullptr; __atomic_compare_exchange_n(&place, &none, context, false, __ATOMIC_RELEASE, __ATOMIC_RELAXED))
        return;
    Context::destroy(context);
  }
};

bool fill_frame(const Sizes& sizes, const fuseline_tensor* inputs, i64 threads, i64* frame) {
  memcpy(frame, sizes.frame.items, sizes.frame.count * sizeof(i64));
  frame[(i64)Slot::THREADS] = threads;
  const i64* slot = sizes.extents;
  for (i64 at = 0; at < tables.inputs.count; ++at)
    for (i64 dim = 0; dim < inputs[at].rank; ++dim) frame[*slot++] = inputs[at].shape[dim];
  return compute_sizes(sizes.code, frame);
}

// Checks the inputs, and fills the frame for the variant that serves their sizes.
const Variant* choose(const Model& model, const fuseline_tensor* inputs, i64* frame, char* error) {
  for (i64 at = 0; at < tables.inputs.count; ++at) {
    const TensorType& type = tables.inputs[at];
    const fuseline_tensor& input = inputs[at];
    if (!input.dtype || (input.dtype != type.dtype && strcmp(input.dtype, type.dtype)))
      return fail(0, error, "%s must be %s, not %s.", type.name, type.dtype, input.dtype ? input.dtype : "untyped"), nullptr;
    if (input.rank != type.rank)
      return fail(0, error, "%s must have %ld dimensions, not %ld.", type.name, type.rank, (i64)input.rank), nullptr;
  }
  if (fill_frame(tables.sizes, inputs, model.threads, frame)) {
    for (const Condition& condition : tables.conditions) {
      if (frame[condition.holds]) continue;
      char expected[24] = "";
      if (condition.expected >= 0) snprintf(expected, sizeof expected, "%ld", frame[condition.expected]);
      return fail(0, error, "%s%ld%s%s.", condition.before, frame[condition.found], condition.after, expected), nullptr;
    }
    for (const Variant& variant : tables.variants)
      if (fill_frame(variant.sizes, inputs, model.threads, frame) && frame[variant.fits]) return &variant;
  }
  return fail(0, error, "The model was not exported for these shapes: its code depends on their sizes. `fuseline inspect` shows how."), nullptr;
}

void describe_outputs(const Variant& variant, const i64* frame, fuseline_tensor* outputs) {
  const i64* slot = variant.extents;
  for (i64 at = 0; at < tables.outputs.count; ++at) {
    outputs[at].dtype = tables.outputs[at].dtype, outputs[at].rank = tables.outputs[at].rank;
    for (i64 dim = 0; dim < outputs[at].rank; ++dim) outputs[at].shape[dim] = frame[*slot++];
  }
}

int execute(Model& model, const Variant& variant, i64* frame, const fuseline_tensor* inputs, const fuseline_tensor* outputs, char* error) {
  const i64* slot = variant.addresses;
  for (i64 at = 0; at < tables.inputs.count; ++at) frame[*slot++] = (i64)inputs[at].data;
  for (i64 at = 0; at < tables.outputs.count; ++at) frame[*slot++] = (i64)outputs[at].data;
  for (const Placed& weight : variant.weights) frame[weight.slot] = (i64)(model.weights.aligned + weight.offset);
  for (const Linked& linked : variant.functions) frame[linked.slot] = (i64)linked.function;

  const i64 dense = frame[(i64)Slot::ARENA_BYTES], scratch = model.threads * frame[(i64)Slot::SCRATCH_BYTES];
  Context* context = model.take();
  if (!context || !context->provide(dense, scratch)) {
    Context::destroy(context);
    return fail(SAVED_OUT_OF_MEMORY, error, "The system refused the %ld bytes that the call needs.", dense + scratch);
  }
  frame[(i64)Slot::ARENA] = (i64)context->arena.aligned;
  frame[(i64)Slot::SCRATCH] = (i64)context->arena.aligned + context->dense_bytes;
  auto in_pool = [&](Work work, void* data, i64 threads) { context->pool.run(work, data, threads); };
  i32 faults = 0;
  for (const i64* step : variant.steps)
    if (!faults) faults = run_kernels(step, frame, in_pool);
  model.give_back(context);
  for (const Fault& fault : tables.faults)
    if (faults & fault.bit) return fail(fault.bit, error, "%s", fault.message);
  return 0;
}

int describe(fuseline_model* model, const fuseline_tensor* inputs, fuseline_tensor* outputs, char* error) {
  i64 frame[tables.longest_frame];
  const Variant* variant = choose(*(Model*)model, inputs, frame, error);
  if (!variant) return SAVED_REFUSED;
  describe_outputs(*variant, frame, outputs);
  return 0;
}

int run(fuseline_model* model, const fuseline_tensor* inputs, fuseline_tensor* outputs, char* error) {
  i64 frame[tables.longest_frame];
  const Variant* variant = choose(*(Model*)model, inputs, frame, error);
  if (!variant) return SAVED_REFUSED;
  // Outputs that were described for other inputs might be too small.
  const i64* slot = variant->extents;
  for (i64 at = 0; at < tables.outputs.count; ++at) {
    bool fits = outputs[at].rank == tables.outputs[at].rank;
    for (i64 dim = 0; dim < tables.outputs[at].rank; ++dim) fits &= outputs[at].shape[dim] == frame[*slot++];
    if (!fits) return fail(SAVED_REFUSED, error, "Output %ld does not have the shape that `describe` gives for these inputs.", at);
  }
  return execute(*(Model*)model, *variant, frame, inputs, outputs, error);
}

void close_model(fuseline_model* opened) {
  Model* model = (Model*)opened;
  for (Context* context : model->idle) Context::destroy(context);
  model->weights.release();
  free(model);
}

// The file is mapped, not read, so that processes share its pages, and only those that are used take memory.
bool map_weights(const char* path, Mapping& weights, char* error) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  struct stat status;
  bool is_mapped = false;
  if (file < 0 || fstat(file, &status))
    fail(0, error, "%s cannot be read: %m.", path);
  else if (status.st_size != tables.weight_bytes)
    fail(0, error, "%s is damaged: it has %ld bytes, not %ld.", path, (i64)status.st_size, tables.weight_bytes);
  else if (!weights.reserve(status.st_size) || mmap(weights.aligned, status.st_size, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED)
    fail(0, error, "%s cannot be mapped: %m.", path);
  else
    is_mapped = true;
  if (is_mapped) madvise(weights.aligned, status.st_size, MADV_HUGEPAGE);  // for what is not yet cached
  if (file >= 0) close(file);
  return is_mapped;
}

}  // namespace

FL_EXPORT fuseline_model* fuseline_open(const char* weights, int threads, char* error) {
  for (const char* feature : tables.features)
    if (!has_feature(feature))
      return fail(0, error, "The model was exported for %s, but this CPU lacks %s. Export it with other `cpus`.", tables.cpu, feature), nullptr;
  Model* model = (Model*)calloc(1, sizeof(Model));
  if (!model) return fail(0, error, "The system has no memory left."), nullptr;
  *(fuseline_model*)model = {tables.inputs.count, tables.outputs.count, threads > 0 ? threads : usable_cores(), describe, run, close_model};
  if (map_weights(weights, model->weights, error)) return model;
  close_model(model);
  return nullptr;
}

#include "saved/python.h"
