#include "kernels/activation.h"

dsdk_status find_activation(const simd_path *simd, const dsdk_call *call, element_type type,
                            map_routine **routine, dsdk_sink *sink) {
  static const struct {
    const char *name;
    map_op op;
  } activations[] = {
      {"relu", MAP_RELU}, {"gelu", MAP_GELU}, {"gelu_tanh", MAP_GELU_TANH}, {"silu", MAP_SILU}};
  const dsdk_attribute *attribute = find_attribute(call, "activation");
  const char *name = attribute ? attribute->string_value : "none";
  *routine = NULL;
  if (strcmp(name, "none") == 0) return DSDK_OK;
  for (size_t i = 0; i < sizeof activations / sizeof *activations; i++) {
    if (strcmp(name, activations[i].name) != 0) continue;
    *routine = simd->maps[type][activations[i].op];
    return DSDK_OK;
  }
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "the activation %s is not fused", name);
}
