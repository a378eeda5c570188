/* Runs a saved model that takes one float32 matrix and gives one, on numbers from standard input.
 *
 *     cc -I FOLDER run_saved_model.c -o run_saved_model -ldl
 *     echo 1 2 3 4 5 6 | ./run_saved_model FOLDER 2 3
 */
#include <stdio.h>
#include <stdlib.h>

#include "fuseline.h"

static int64_t elements(const fuseline_tensor* tensor) {
  int64_t count = 1;
  for (int64_t dim = 0; dim < tensor->rank; ++dim) count *= tensor->shape[dim];
  return count;
}

static int fail(const char* message) {
  fprintf(stderr, "%s\n", message);
  return 1;
}

int main(int count, char** arguments) {
  if (count != 4) return fail("usage: run_saved_model FOLDER ROWS COLUMNS");
  char error[FUSELINE_ERROR_BYTES];
  fuseline_model* model = fuseline_load(arguments[1], 0, error);
  if (!model) return fail(error);
  if (model->input_count != 1 || model->output_count != 1) return fail("The model must take and give one tensor.");

  fuseline_tensor input = {"float32", 2, {atoll(arguments[2]), atoll(arguments[3])}, NULL}, output;
  if (model->describe(model, &input, &output, error)) return fail(error);
  if (strcmp(output.dtype, "float32")) return fail("The model must give float32.");
  float *given = (float*)malloc(elements(&input) * sizeof(float)), *result = (float*)malloc(elements(&output) * sizeof(float));
  if (!given || !result) return fail("There is no memory left.");
  for (int64_t at = 0; at < elements(&input); ++at)
    if (scanf("%f", &given[at]) != 1) return fail("The input has too few numbers.");

  input.data = given, output.data = result;
  if (model->run(model, &input, &output, error)) return fail(error);
  for (int64_t at = 0; at < elements(&output); ++at) printf("%.9g\n", result[at]);
  model->close(model);
  free(given), free(result);
  return 0;
}
