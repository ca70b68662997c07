kernel void probe(global uint *numbers) {
  size_t i = get_global_id(0);
  numbers[i] = numbers[i] * 3 + SALT;
}
