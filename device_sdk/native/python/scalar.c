/* Python scalars as the bytes of a dtype. */
#include "binding.h"

#include <math.h>

/* Rounds once, to nearest with ties to even, to a 16-bit float with this many fraction bits. */
static uint16_t to_half(double value, int fraction_bits) {
  int bias = (1 << (14 - fraction_bits)) - 1, exponent;
  uint32_t sign = signbit(value) ? 0x8000 : 0, infinity = 0x7FFFu >> fraction_bits << fraction_bits;
  if (isnan(value)) return (uint16_t)(sign | infinity | 1u << (fraction_bits - 1));
  if (isinf(value) || value == 0) return (uint16_t)(sign | (value == 0 ? 0 : infinity));
  frexp(value, &exponent);
  exponent = exponent - 1 < 1 - bias ? 1 - bias : exponent - 1;
  /* The leading bit of a normal number, and a carry out of the fraction, add to the exponent. */
  uint32_t significand = (uint32_t)nearbyint(ldexp(fabs(value), fraction_bits - exponent));
  uint32_t bits = ((uint32_t)(exponent + bias - 1) << fraction_bits) + significand;
  return (uint16_t)(sign | (bits < infinity ? bits : infinity));
}

static void store_real(double value, int code, int bits, unsigned char *bytes) {
  if (bits == 64) {
    memcpy(bytes, &value, 8);
  } else if (bits == 32) {
    memcpy(bytes, &(float){(float)value}, 4);
  } else {
    memcpy(bytes, &(uint16_t){to_half(value, code == DSDK_BFLOAT ? 7 : 10)}, 2);
  }
}

static bool store_integer(PyObject *value, dsdk_dtype dtype, host_cell *cell) {
  PyObject *whole = PyNumber_Long(value);
  if (!whole) return false;
  uint64_t bits;
  bool fits;
  if (dtype.code == DSDK_INT) {
    long long number = PyLong_AsLongLong(whole), sign = number >> (dtype.bits - 1);
    bits = (uint64_t)number;
    fits = sign == 0 || sign == -1;
  } else {
    bits = PyLong_AsUnsignedLongLong(whole);
    fits = bits >> (dtype.bits - 1) <= 1;
  }
  Py_DECREF(whole);
  switch (dtype.bits) {
    case 8: cell->bytes[0] = (uint8_t)bits; break;
    case 16: memcpy(cell->bytes, &(uint16_t){(uint16_t)bits}, 2); break;
    case 32: memcpy(cell->bytes, &(uint32_t){(uint32_t)bits}, 4); break;
    default: memcpy(cell->bytes, &bits, 8);
  }
  return fits && !PyErr_Occurred();
}

static bool store(PyObject *value, dsdk_dtype dtype, host_cell *cell) {
  if (dtype.code == DSDK_BOOL) {
    cell->bytes[0] = PyObject_IsTrue(value) > 0;
  } else if (dtype.code == DSDK_INT || dtype.code == DSDK_UINT) {
    return store_integer(value, dtype, cell);
  } else if (dtype.code == DSDK_COMPLEX) {
    Py_complex number = PyComplex_AsCComplex(value);
    store_real(number.real, DSDK_FLOAT, dtype.bits / 2, cell->bytes);
    store_real(number.imag, DSDK_FLOAT, dtype.bits / 2, cell->bytes + dtype.bits / 16);
  } else {
    store_real(PyFloat_AsDouble(value), dtype.code, dtype.bits, cell->bytes);
  }
  return !PyErr_Occurred();
}

bool scalar_store(PyObject *value, dsdk_dtype dtype, host_cell *cell) {
  static const char *const kinds[] = {[DSDK_INT] = "int",
                                      [DSDK_UINT] = "uint",
                                      [DSDK_FLOAT] = "float",
                                      [DSDK_BFLOAT] = "bfloat",
                                      [DSDK_COMPLEX] = "complex"};
  if (store(value, dtype, cell)) return true;
  PyErr_Clear();
  return raise_error("ScalarOverflowError", "the scalar %.80R does not fit %s%d", value,
                     kinds[dtype.code], dtype.bits);
}
