kernel void racy(global int *x) { x[0] = get_global_id(0); }
