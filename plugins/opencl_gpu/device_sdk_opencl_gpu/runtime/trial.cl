kernel void trial(global uint *numbers) {
  size_t i = get_global_id(0);
  numbers[i] = numbers[i] * 3 + SALT;
}
