#include "kernels/kernels.h"

static int is_supported(const dsdk_tensor *tensor) {
  return dsdk_has_dtype(tensor, DSDK_FLOAT, 32) || dsdk_has_dtype(tensor, DSDK_FLOAT, 16) ||
         dsdk_has_dtype(tensor, DSDK_INT, 8);
}

dsdk_status check_dtypes(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                         dsdk_sink *sink) {
  /* The host has promoted the inputs to one dtype. */
  if (is_supported(call->inputs[0]) && is_supported(call->outputs[0])) return DSDK_OK;
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "only float32, float16 and int8 are supported");
}

dsdk_status launch_formula(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  const dsdk_tensor *a = call->inputs[0], *out = call->outputs[0];
  npu_map_task task = {
      .formula = *(const npu_formula *)call->kernel_data,
      .input_dtype = dtype_of(a),
      .output_dtype = dtype_of(out),
      .a = address_of(a),
      .b = call->input_count > 1 ? address_of(call->inputs[1]) : 0,
      .out = address_of(out),
      .immediate = call->attribute_count ? (float)call->attributes[0]->float_value : 0,
      .count = dsdk_element_count(out),
  };
  return queued(device, call->stream, npu_map(device->context, &task), sink);
}
