/* Part of kiln.h: convolution plans and find. The fields mean what they do in kiln/conv.h. */
#ifndef KILN_C_CONV_H
#define KILN_C_CONV_H

#include "kiln/c/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_conv_plan kiln_conv_plan;
typedef struct kiln_conv_results kiln_conv_results;

/* Problems */

enum {
  KILN_CONV_FORWARD,
  KILN_CONV_BACKWARD_DATA,
  KILN_CONV_BACKWARD_FILTER,
  KILN_CONV_BACKWARD_BIAS
};
enum { KILN_CHANNELS_FIRST, KILN_CHANNELS_LAST, KILN_STRIDED };
enum {
  KILN_IDENTITY,
  KILN_RELU,
  KILN_CLIPPED_RELU,
  KILN_LEAKY_RELU,
  KILN_ELU,
  KILN_SIGMOID,
  KILN_TANH,
  KILN_GELU,
  KILN_SILU,
  KILN_EXPRESSION
};
enum { KILN_PAD_ZEROS, KILN_PAD_REFLECT, KILN_PAD_REPLICATE, KILN_PAD_CIRCULAR };
enum { KILN_PER_CHANNEL, KILN_PER_IMAGE_AND_CHANNEL };
enum { KILN_NORM_RMS, KILN_NORM_LAYER, KILN_NORM_L2 };
enum { KILN_FILTER_SCALE_NONE, KILN_FILTER_SCALE_TENSOR, KILN_FILTER_SCALE_CHANNEL };

/* Axes are (N, C, spatial...) or (K, C / groups, filter...) whatever the layout. */
typedef struct kiln_tensor {
  kiln_type type;
  int16_t rank; /* 0: there is no such tensor */
  int16_t layout;
  int64_t shape[5];
  int64_t strides[5]; /* in elements; only for KILN_STRIDED */
} kiln_tensor;

/* A value for each spatial axis, outermost first. Stride, dilation, groups and upsample are 1 by
 * default. */
typedef struct kiln_conv_window {
  size_t size;
  int64_t stride[3];
  int64_t pad_low[3];
  int64_t pad_high[3];
  int64_t dilation[3];
  int64_t groups;
  int64_t flip;
  int64_t padding;
  int64_t upsample[3];
} kiln_conv_window;

typedef struct kiln_conv_epilogue {
  size_t size;
  int32_t bias;
  int32_t scale;
  kiln_type vector_type; /* of bias and scale; the output's by default */
  int32_t activation;
  int64_t nan_to_zero;
  const char* expression;
  kiln_tensor residual;
  int64_t residual_after_activation;
} kiln_conv_epilogue;

typedef struct kiln_conv_prologue {
  size_t size;
  int32_t a;
  int32_t b;
  int32_t per;
  int32_t activation;
  const char* expression;
} kiln_conv_prologue;

typedef struct kiln_conv_channel_norm {
  size_t size;
  int32_t norm;
  int32_t weight;
  int32_t bias;
  int32_t activation;
  int64_t in_place;
} kiln_conv_channel_norm;

typedef struct kiln_conv_statistics {
  size_t size;
  int32_t per;
  int32_t affine;
  int64_t norm_groups;
} kiln_conv_statistics;

typedef struct kiln_conv_derivative {
  size_t size;
  int32_t activation;
  int32_t from_result;
  int32_t a_and_b;
  int32_t per;
  int64_t norm_groups;
  int32_t affine;
  int32_t bias_gradient;
} kiln_conv_derivative;

typedef struct kiln_conv_norm_backward {
  size_t size;
  int64_t per;
} kiln_conv_norm_backward;

/* Which scales of an 8-bit problem are operands, and whether it writes amax. */
typedef struct kiln_conv_quantization {
  size_t size;
  int32_t source_scale;
  int32_t filter_scale;
  int32_t residual_scale;
  int32_t output_scale;
  int64_t amax;
} kiln_conv_quantization;

typedef struct kiln_conv_problem {
  size_t size;
  int32_t pass;
  int32_t allow_tf32;
  kiln_tensor x;
  kiln_tensor w;
  kiln_tensor y;
  const kiln_conv_window* window;
  const kiln_conv_epilogue* epilogue;
  /* A second forward convolution, of y. Its w, y, window and epilogue are read. */
  const struct kiln_conv_problem* second;
  /* Null for none. A pair has them here, and not in its second. */
  const kiln_conv_prologue* prologue;
  const kiln_conv_channel_norm* channel_norm;
  const kiln_conv_statistics* statistics;
  const kiln_conv_derivative* derivative;
  const kiln_conv_norm_backward* norm_backward;
  const kiln_conv_quantization* quantization;
} kiln_conv_problem;

/* These set the type, rank and shape of their last argument, and keep its layout. */
KILN_C_API kiln_status kiln_conv_output_shape(const kiln_tensor* x, const kiln_tensor* w,
                                              const kiln_conv_window* window, kiln_tensor* y);
KILN_C_API kiln_status kiln_conv_transposed_shape(const kiln_tensor* y, const kiln_tensor* w,
                                                  const kiln_conv_window* window,
                                                  const int64_t* output_padding, kiln_tensor* x);

/* One tensor that an execution takes. */
typedef struct kiln_conv_operand_info {
  size_t size;
  const char* name; /* of its field in kiln_conv_operands; the text is never freed */
  size_t offset;    /* of that field */
  size_t bytes;     /* from its first element to the end of its last */
  int64_t role;     /* KILN_ROLE_INPUT or KILN_ROLE_OUTPUT */
  kiln_tensor tensor;
} kiln_conv_operand_info;

/* A problem's operands, the main output first. */
KILN_C_API kiln_status kiln_conv_operand_count(const kiln_conv_problem* problem, size_t* count);
KILN_C_API kiln_status kiln_conv_operand(const kiln_conv_problem* problem, size_t index,
                                         kiln_conv_operand_info* operand);

/* Plans */

typedef struct kiln_conv_options {
  size_t size;
  const size_t* workspace_limit;
  int32_t deterministic;
  int32_t contain_nan;
  kiln_switch tune;
  int32_t runtime_shapes;
  const char* algorithm;
  const char* device; /* a card's name, such as "h100": planning then needs no GPU */
  kiln_stream stream; /* where the plan is about to run */
} kiln_conv_options;

/* Null stands for each one's default. */
typedef struct kiln_conv_scalars {
  size_t size;
  const double* alpha;
  const double* beta;
  const double* gamma;
  const double* coefficient;
  const double* prologue_coefficient;
  const double* norm_coefficient;
  const double* epsilon;
  const double* derivative_coefficient;
  const double* output_scale;
} kiln_conv_scalars;

/* The activations of one execution, where they aren't the plan's own. */
typedef struct kiln_conv_sizes {
  size_t size;
  kiln_tensor x;
  kiln_tensor y;
  kiln_tensor residual;
} kiln_conv_sizes;

/* A gradient goes by the name of the tensor that it is the gradient of. */
typedef struct kiln_conv_operands {
  size_t size;
  kiln_address x, w, y, bias, scale, residual;
  kiln_address w1, bias1, scale1, residual1; /* of the second convolution */
  kiln_address workspace;
  size_t workspace_bytes;
  const kiln_conv_scalars* scalars;
  const kiln_conv_scalars* second_scalars;
  const kiln_conv_sizes* sizes;
  kiln_address a, b; /* of the prologue */
  kiln_address channel_norm_weight, channel_norm_bias, normalized;
  kiln_address mean, variance, norm_weight, norm_bias, next_a, next_b; /* of the statistics */
  /* Of the derivative, which reads mean, variance and norm_weight too. */
  kiln_address raw, activated, raw_a, raw_b;
  kiln_address norm_weight_gradient, norm_bias_gradient, bias_gradient, next_p, next_q, next_r;
  /* Of the norm's backward. */
  kiln_address source_raw, source_mean, source_p, source_q, source_r, raw_gradient;
  /* Of an 8-bit problem. All are f32. */
  kiln_address source_scale, filter_scale, residual_scale, output_scale, amax;
} kiln_conv_operands;

KILN_C_API kiln_status kiln_conv_plan_create(kiln_manager* manager,
                                             const kiln_conv_problem* problem,
                                             const kiln_conv_options* options,
                                             kiln_conv_plan** plan);
KILN_C_API void kiln_conv_plan_destroy(kiln_conv_plan* plan);
/* Null sizes are the plan's own. */
KILN_C_API kiln_status kiln_conv_plan_workspace_size(const kiln_conv_plan* plan,
                                                     const kiln_conv_sizes* sizes, size_t* bytes);
KILN_C_API kiln_status kiln_conv_plan_preload(const kiln_conv_plan* plan, kiln_stream stream);
/* Starts compiling in the background for these sizes, by default the plan's own. */
KILN_C_API kiln_status kiln_conv_plan_compile_async(const kiln_conv_plan* plan,
                                                    const kiln_conv_sizes* sizes);
/* The same, and says whether executing would no longer wait for the compiler. */
KILN_C_API kiln_status kiln_conv_plan_ready(const kiln_conv_plan* plan,
                                            const kiln_conv_sizes* sizes, int32_t* ready);
KILN_C_API kiln_status kiln_conv_plan_execute(const kiln_conv_plan* plan,
                                              const kiln_conv_operands* operands,
                                              kiln_stream stream);
/* In the form that kiln_conv_options.algorithm takes. */
KILN_C_API const char* kiln_conv_plan_name(const kiln_conv_plan* plan);
KILN_C_API kiln_status kiln_conv_plan_describe(const kiln_conv_plan* plan, const char** text);

/* Choosing an algorithm */

typedef struct kiln_conv_find_options {
  size_t size;
  size_t max_candidates; /* how many are timed: 24 by default, SIZE_MAX for all */
  /* Only the inputs are read and the workspace written. With none, find makes its own. */
  const kiln_conv_operands* operands;
  int64_t forget; /* don't record the winner for later plans */
} kiln_conv_find_options;

enum { KILN_CONV_RESULT_OK, KILN_CONV_RESULT_WRONG, KILN_CONV_RESULT_FAILED };

typedef struct kiln_conv_result {
  size_t size;
  const char* name;
  const char* algorithm;
  const char* message; /* what went wrong */
  double estimated_us;
  double measured_us; /* 0 from kiln_conv_rank */
  size_t workspace;
  int32_t outcome;
  int32_t deterministic;
  int32_t spreads_nan;
  int32_t tf32;
} kiln_conv_result;

/* Fastest first by the cost model. Runs nothing. */
KILN_C_API kiln_status kiln_conv_rank(kiln_manager* manager, const kiln_conv_problem* problem,
                                      const kiln_conv_options* options,
                                      kiln_conv_results** results);
/* Fastest first as timed on the options' stream, with those that failed last. */
KILN_C_API kiln_status kiln_conv_find(kiln_manager* manager, const kiln_conv_problem* problem,
                                      const kiln_conv_options* options,
                                      const kiln_conv_find_options* find_options,
                                      kiln_conv_results** results);
KILN_C_API void kiln_conv_results_destroy(kiln_conv_results* results);
KILN_C_API size_t kiln_conv_results_count(const kiln_conv_results* results);
KILN_C_API kiln_status kiln_conv_results_get(const kiln_conv_results* results, size_t index,
                                             kiln_conv_result* result);

#ifdef __cplusplus
}
#endif

#endif
