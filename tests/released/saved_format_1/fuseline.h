/* Runs a model that fuseline.export has saved. This header is all that a C or C++ program needs; link with -ldl.
 *
 *     char error[FUSELINE_ERROR_BYTES];
 *     fuseline_model* model = fuseline_load("folder", 0, error);
 *     model->describe(model, inputs, outputs, error);    fills in the outputs' types and shapes
 *     model->run(model, inputs, outputs, error);         once each output has its memory
 *     model->close(model);
 *
 * A function that fails returns NULL or a number other than 0, and writes the cause into `error`.
 * Threads may share a model, and a forked child may go on using it.
 */
#ifndef FUSELINE_H
#define FUSELINE_H

#include <dlfcn.h>
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define FUSELINE_FORMAT 1
#define FUSELINE_ERROR_BYTES 1024
#define FUSELINE_MOST_DIMENSIONS 16

typedef struct fuseline_tensor {
  const char* dtype; /* as PyTorch names it, such as "float32" or "int64" */
  int64_t rank;
  int64_t shape[FUSELINE_MOST_DIMENSIONS];
  void* data; /* contiguous, with the last dimension innermost; an output shares no memory with another tensor */
} fuseline_tensor;

typedef struct fuseline_model {
  int64_t input_count, output_count; /* `fuseline inspect` lists both, in their order */
  int64_t threads;
  int (*describe)(struct fuseline_model*, const fuseline_tensor* inputs, fuseline_tensor* outputs, char* error);
  int (*run)(struct fuseline_model*, const fuseline_tensor* inputs, fuseline_tensor* outputs, char* error);
  void (*close)(struct fuseline_model*);
} fuseline_model;

/* A library that is cut short would crash the dynamic linker. Its table of sections is its last part. */
static inline int fuseline_is_whole(const char* path) {
  Elf64_Ehdr head;
  FILE* file = fopen(path, "rb");
  int is_whole = file && fread(&head, sizeof head, 1, file) == 1 && !fseek(file, 0, SEEK_END) &&
                 (uint64_t)ftell(file) >= head.e_shoff + (uint64_t)head.e_shnum * head.e_shentsize;
  if (file) fclose(file);
  return is_whole;
}

/* With 0 for `threads`, it uses the cores that the process may use. */
static inline fuseline_model* fuseline_load(const char* folder, int threads, char* error) {
  char path[4096], id[33], cpus[256], cpu[32];
  int format = 0, used = 0;
  snprintf(path, sizeof path, "%s/plan.json", folder);
  FILE* plan = fopen(path, "r");
  /* The plan starts with these three entries, and lists the best kind of CPU first. */
  int found = plan ? fscanf(plan, " { \"format\": %d , \"id\": \"%32[0-9a-f]\" , \"cpus\": [%255[^]]", &format, id, cpus) : 0;
  if (plan) fclose(plan);
  if (found > 0 && format > FUSELINE_FORMAT) {
    snprintf(error, FUSELINE_ERROR_BYTES, "%.800s has format %d, which needs a newer fuseline.h.", folder, format);
    return NULL;
  }
  snprintf(error, FUSELINE_ERROR_BYTES, "%.800s is missing or damaged.", path);
  for (const char* rest = cpus; found == 3 && sscanf(rest, " \"%31[^\"]\"%n", cpu, &used) == 1; rest += used + (rest[used] == ',')) {
#if defined(__x86_64__)
    const int is_runnable = !strncmp(cpu, "x86-64", 6);
#else
    const int is_runnable = strncmp(cpu, "x86-64", 6) != 0;
#endif
    if (!is_runnable) {
      if (rest == cpus) snprintf(error, FUSELINE_ERROR_BYTES, "%.800s was exported for %s, which this CPU is not.", folder, cpu);
      continue;
    }
    snprintf(path, sizeof path, "%s/%s-%s.so", folder, cpu, id);
    if (!fuseline_is_whole(path)) {
      snprintf(error, FUSELINE_ERROR_BYTES, "%.800s is missing or cut short.", path);
      return NULL;
    }
    void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
      snprintf(error, FUSELINE_ERROR_BYTES, "%s", dlerror());
      return NULL;
    }
    fuseline_model* (*open_model)(const char* weights, int threads, char* error);
    *(void**)&open_model = dlsym(library, "fuseline_open");
    snprintf(path, sizeof path, "%s/weights-%s.bin", folder, id);
    fuseline_model* model = open_model ? open_model(path, threads, error) : NULL;
    if (model) return model;
  }
  return NULL;
}

#endif
