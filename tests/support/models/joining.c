/* A backend that behaves as ONNX Runtime's does, for a model with one FP32 X and Y of dims [1].
 *
 * It joins the rows of a batch, and returns each as its share of the batch's sum. A negative value
 * fails the whole batch with an error that quotes it, after as many milliseconds as it is below
 * -1000. A failed batch raises `fail`, and not `execution_count`.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

enum { INTERNAL = 1, FP32 = 11, FINAL = 1, RELEASE_ALL = 1 };

void *TRITONSERVER_ErrorNew(int, const char *);
void TRITONSERVER_ErrorDelete(void *);
void *TRITONBACKEND_RequestInputByIndex(void *, uint32_t, void **);
void *TRITONBACKEND_InputBuffer(void *, uint32_t, const float **, uint64_t *, int *, int64_t *);
void *TRITONBACKEND_ResponseNew(void **, void *);
void *TRITONBACKEND_ResponseOutput(void *, void **, const char *, int, const int64_t *, uint32_t);
void *TRITONBACKEND_OutputBuffer(void *, float **, uint64_t, int *, int64_t *);
void *TRITONBACKEND_ResponseSend(void *, uint32_t, void *);
void *TRITONBACKEND_RequestRelease(void *, uint32_t);
void *TRITONBACKEND_ModelInstanceReportStatistics(void *, void *, bool, uint64_t, uint64_t,
                                                  uint64_t, uint64_t);
void *TRITONBACKEND_ModelInstanceReportBatchStatistics(void *, uint64_t, uint64_t, uint64_t,
                                                       uint64_t, uint64_t);

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static int64_t rows_of(void *request, const float **values) {
  void *input;
  uint64_t size;
  int memory = 0;
  int64_t device = 0;
  TRITONBACKEND_RequestInputByIndex(request, 0, &input);
  TRITONBACKEND_InputBuffer(input, 0, values, &size, &memory, &device);
  return size / sizeof(float);
}

void *TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
  uint64_t began = now(), all_rows = 0;
  const float *x;
  float sum = 0, lowest = 0;
  for (uint32_t r = 0; r < count; r++)
    for (int64_t rows = rows_of(requests[r], &x), i = 0; i < rows; i++, all_rows++) {
      sum += x[i];
      lowest = x[i] < lowest ? x[i] : lowest;
    }
  usleep(lowest < -1000 ? (-lowest - 1000) * 1000 : 5000);

  char text[300];
  snprintf(text, sizeof text,
           "onnx runtime error 2: Non-zero status code returned while running Gather node. "
           "Name:'/embeddings/word_embeddings/Gather' Status Message: indices element out of data "
           "bounds, idx=%.0f, in /opt/onnxruntime/gather.cc", lowest);
  void *error = lowest < 0 ? TRITONSERVER_ErrorNew(INTERNAL, text) : NULL;
  for (uint32_t r = 0; r < count; r++) {
    void *response, *output;
    float *y;
    int memory = 0;
    int64_t device = 0, shape[] = {rows_of(requests[r], &x), 1};
    TRITONBACKEND_ResponseNew(&response, requests[r]);
    if (!error) {
      TRITONBACKEND_ResponseOutput(response, &output, "Y", FP32, shape, 2);
      TRITONBACKEND_OutputBuffer(output, &y, shape[0] * sizeof(float), &memory, &device);
      for (int64_t i = 0; i < shape[0]; i++) y[i] = sum ? x[i] / sum : 0;
    }
    TRITONBACKEND_ResponseSend(response, FINAL, error);
  }
  uint64_t ended = now();
  for (uint32_t r = 0; r < count; r++) {
    TRITONBACKEND_ModelInstanceReportStatistics(instance, requests[r], !error, began, began, ended,
                                                ended);
    TRITONBACKEND_RequestRelease(requests[r], RELEASE_ALL);
  }
  if (error)
    TRITONSERVER_ErrorDelete(error);
  else
    TRITONBACKEND_ModelInstanceReportBatchStatistics(instance, all_rows, began, began, ended, ended);
  return NULL;
}
