/* Kiln from C99: a kernel of one's own fills a signal, and a convolution plan filters it. */
#include <kiln.h>
#include <stdio.h>
#include <stdlib.h>

enum { LENGTH = 100, TAPS = 3 };

static void check(kiln_status status) {
  if (status == KILN_OK) return;
  fprintf(stderr, "%s: %s\n", kiln_status_name(status), kiln_last_error());
  exit(EXIT_FAILURE);
}

static kiln_pack* make_pack(void) {
  const kiln_source source = {
      .size = sizeof source,
      .text =
          "__global__ void ramp(float* x, float step) { x[threadIdx.x] = step * threadIdx.x; }"};
  const char* kernels =
      "[{\"name\": \"ramp\", \"params\": ["
      "  {\"name\": \"x\", \"type\": \"f32*\", \"role\": \"output\"},"
      "  {\"name\": \"step\", \"type\": \"f32\"}]}]";
  kiln_pack* pack = NULL;
  check(kiln_pack_from_source(&source, kernels, &pack));
  return pack;
}

static kiln_conv_plan* make_plan(kiln_manager* manager, const char* device) {
  kiln_conv_problem problem = {.size = sizeof problem,
                               .x = {.type = KILN_F32, .rank = 3, .shape = {1, 1, LENGTH}},
                               .w = {.type = KILN_F32, .rank = 3, .shape = {1, 1, TAPS}}};
  check(kiln_conv_output_shape(&problem.x, &problem.w, problem.window, &problem.y));
  const size_t no_workspace = 0;
  const kiln_conv_options options = {
      .size = sizeof options, .workspace_limit = &no_workspace, .device = device};
  kiln_conv_plan* plan = NULL;
  check(kiln_conv_plan_create(manager, &problem, &options, &plan));
  return plan;
}

/* Returns the filter's last output. */
static float run(kiln_manager* manager, const kiln_pack* pack, const kiln_conv_plan* plan) {
  const kiln_stream stream = NULL;
  const float difference[TAPS] = {-1, 0, 1};
  kiln_buffer* buffers[3];
  for (int i = 0; i < 3; ++i)
    check(kiln_buffer_create(LENGTH * sizeof(float), stream, &buffers[i]));
  const kiln_conv_operands operands = {.size = sizeof operands,
                                       .x = kiln_buffer_address(buffers[0]),
                                       .w = kiln_buffer_address(buffers[1]),
                                       .y = kiln_buffer_address(buffers[2])};
  check(kiln_copy_to_device(operands.w, difference, sizeof difference, stream));

  kiln_kernel* ramp = NULL;
  check(kiln_manager_get(manager, pack, "ramp", NULL, &ramp));
  const kiln_geometry geometry = {.size = sizeof geometry, .grid = {1}, .block = {LENGTH}};
  const kiln_value arguments[] = {kiln_pointer(operands.x), kiln_float(1.5)};
  check(kiln_kernel_launch(ramp, &geometry, arguments, 2, stream));
  check(kiln_conv_plan_execute(plan, &operands, stream));

  float y[LENGTH - TAPS + 1];
  check(kiln_copy_to_host(y, operands.y, sizeof y, stream));
  kiln_kernel_destroy(ramp);
  for (int i = 0; i < 3; ++i) kiln_buffer_destroy(buffers[i]);
  return y[LENGTH - TAPS];
}

int main(void) {
  const int has_gpu = kiln_device_count() > 0;
  kiln_manager* manager = NULL;
  check(kiln_manager_create(NULL, &manager));
  kiln_pack* pack = make_pack();
  kiln_conv_plan* plan = make_plan(manager, has_gpu ? NULL : "h100");
  printf("Kiln %s plans %s\n", kiln_version(), kiln_conv_plan_name(plan));

  int right = 1;
  if (has_gpu) {
    const float last = run(manager, pack, plan);
    printf("The last output is %g, and should be 3\n", last);
    right = last == 3;
  } else {
    check(kiln_manager_compile(manager, pack, "ramp", "sm_90"));
    puts("There is no GPU, so nothing was launched.");
  }
  kiln_conv_plan_destroy(plan);
  kiln_pack_destroy(pack);
  kiln_manager_destroy(manager);
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
