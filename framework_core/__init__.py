"""A small tensor framework, and an Array API namespace. It knows devices through device_sdk."""

import math as _math
import sys as _sys

from device_sdk.host import Device, get_device
from device_sdk.host import dtypes as _dtypes
from device_sdk.host import fallback as fallback
from device_sdk.host.interception import current_tracer as _current_tracer
from framework_core.array_api.conversion import asarray as asarray
from framework_core.array_api.conversion import astype as astype
from framework_core.array_api.conversion import from_dlpack as from_dlpack
from framework_core.array_api.creation import arange as arange
from framework_core.array_api.creation import empty as empty
from framework_core.array_api.creation import empty_like as empty_like
from framework_core.array_api.creation import eye as eye
from framework_core.array_api.creation import full as full
from framework_core.array_api.creation import full_like as full_like
from framework_core.array_api.creation import linspace as linspace
from framework_core.array_api.creation import meshgrid as meshgrid
from framework_core.array_api.creation import ones as ones
from framework_core.array_api.creation import ones_like as ones_like
from framework_core.array_api.creation import tril as tril
from framework_core.array_api.creation import triu as triu
from framework_core.array_api.creation import zeros as zeros
from framework_core.array_api.creation import zeros_like as zeros_like
from framework_core.array_api.data_types import can_cast as can_cast
from framework_core.array_api.data_types import finfo as finfo
from framework_core.array_api.data_types import iinfo as iinfo
from framework_core.array_api.data_types import isdtype as isdtype
from framework_core.array_api.data_types import result_type as result_type
from framework_core.array_api.elementwise import ceil as ceil
from framework_core.array_api.elementwise import clip as clip
from framework_core.array_api.elementwise import conj as conj
from framework_core.array_api.elementwise import copysign as copysign
from framework_core.array_api.elementwise import floor as floor
from framework_core.array_api.elementwise import imag as imag
from framework_core.array_api.elementwise import isfinite as isfinite
from framework_core.array_api.elementwise import isinf as isinf
from framework_core.array_api.elementwise import isnan as isnan
from framework_core.array_api.elementwise import logical_and as logical_and
from framework_core.array_api.elementwise import logical_not as logical_not
from framework_core.array_api.elementwise import logical_or as logical_or
from framework_core.array_api.elementwise import logical_xor as logical_xor
from framework_core.array_api.elementwise import positive as positive
from framework_core.array_api.elementwise import real as real
from framework_core.array_api.elementwise import reciprocal as reciprocal
from framework_core.array_api.elementwise import round as round
from framework_core.array_api.elementwise import sign as sign
from framework_core.array_api.elementwise import square as square
from framework_core.array_api.elementwise import trunc as trunc
from framework_core.array_api.indexing import nonzero as nonzero
from framework_core.array_api.indexing import take as take
from framework_core.array_api.indexing import take_along_axis as take_along_axis
from framework_core.array_api.inspection import __array_namespace_info__ as __array_namespace_info__
from framework_core.array_api.manipulation import broadcast_arrays as broadcast_arrays
from framework_core.array_api.manipulation import broadcast_shapes as broadcast_shapes
from framework_core.array_api.manipulation import broadcast_to as broadcast_to
from framework_core.array_api.manipulation import concat as concat
from framework_core.array_api.manipulation import expand_dims as expand_dims
from framework_core.array_api.manipulation import flip as flip
from framework_core.array_api.manipulation import moveaxis as moveaxis
from framework_core.array_api.manipulation import permute_dims as permute_dims
from framework_core.array_api.manipulation import repeat as repeat
from framework_core.array_api.manipulation import reshape as reshape
from framework_core.array_api.manipulation import roll as roll
from framework_core.array_api.manipulation import squeeze as squeeze
from framework_core.array_api.manipulation import stack as stack
from framework_core.array_api.manipulation import tile as tile
from framework_core.array_api.manipulation import unstack as unstack
from framework_core.array_api.products import matrix_transpose as matrix_transpose
from framework_core.array_api.products import tensordot as tensordot
from framework_core.array_api.products import vecdot as vecdot
from framework_core.array_api.sorting import argsort as argsort
from framework_core.array_api.sorting import isin as isin
from framework_core.array_api.sorting import searchsorted as searchsorted
from framework_core.array_api.sorting import sort as sort
from framework_core.array_api.sorting import unique_all as unique_all
from framework_core.array_api.sorting import unique_counts as unique_counts
from framework_core.array_api.sorting import unique_inverse as unique_inverse
from framework_core.array_api.sorting import unique_values as unique_values
from framework_core.array_api.statistics import all as all
from framework_core.array_api.statistics import any as any
from framework_core.array_api.statistics import argmax as argmax
from framework_core.array_api.statistics import argmin as argmin
from framework_core.array_api.statistics import count_nonzero as count_nonzero
from framework_core.array_api.statistics import cumulative_prod as cumulative_prod
from framework_core.array_api.statistics import cumulative_sum as cumulative_sum
from framework_core.array_api.statistics import diff as diff
from framework_core.array_api.statistics import max as max
from framework_core.array_api.statistics import mean as mean
from framework_core.array_api.statistics import min as min
from framework_core.array_api.statistics import prod as prod
from framework_core.array_api.statistics import std as std
from framework_core.array_api.statistics import sum as sum
from framework_core.array_api.statistics import var as var
from framework_core.autograd import no_grad as no_grad
from framework_core.core import exports as _exports
from framework_core.core import hooks as _hooks
from framework_core.core.custom import CustomOp as CustomOp
from framework_core.core.custom import custom_op as custom_op
from framework_core.core.tensor import API_VERSIONS as _API_VERSIONS
from framework_core.core.tensor import Tensor as Tensor
from framework_core.core.tensor import op as _op
from framework_core.graph import to_static as to_static

__array_api_version__ = _API_VERSIONS[-1]
_hooks.namespace = _sys.modules[__name__]

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
newaxis = None

bool = _dtypes.bool_
int8, int16, int32, int64 = _dtypes.SIGNED
uint8, uint16, uint32, uint64 = _dtypes.UNSIGNED
float16, bfloat16, float32, float64 = _dtypes.FLOATS
complex64, complex128 = _dtypes.COMPLEX

# These functions of the standard are the catalogue's native ops themselves.
abs = _op.abs
acos = _op.acos
acosh = _op.acosh
add = _op.add
asin = _op.asin
asinh = _op.asinh
atan = _op.atan
atan2 = _op.atan2
atanh = _op.atanh
bitwise_and = _op.bitwise_and
bitwise_invert = _op.bitwise_invert
bitwise_left_shift = _op.bitwise_left_shift
bitwise_or = _op.bitwise_or
bitwise_right_shift = _op.bitwise_right_shift
bitwise_xor = _op.bitwise_xor
cos = _op.cos
cosh = _op.cosh
divide = _op.divide
equal = _op.equal
erf = _op.erf
exp = _op.exp
expm1 = _op.expm1
floor_divide = _op.floor_divide
greater = _op.greater
greater_equal = _op.greater_equal
hypot = _op.hypot
less = _op.less
less_equal = _op.less_equal
log = _op.log
log1p = _op.log1p
log2 = _op.log2
log10 = _op.log10
logaddexp = _op.logaddexp
matmul = _op.matmul
maximum = _op.maximum
minimum = _op.minimum
multiply = _op.multiply
negative = _op.negative
nextafter = _op.nextafter
not_equal = _op.not_equal
pow = _op.pow
remainder = _op.remainder
signbit = _op.signbit
sin = _op.sin
sinh = _op.sinh
sqrt = _op.sqrt
subtract = _op.subtract
tan = _op.tan
tanh = _op.tanh
where = _op.where


def synchronize(device: str | Device | None = None) -> None:
    """Waits for all work on a device, and raises its failure."""
    if (tracer := _current_tracer()) is not None:
        tracer.waits = True
    get_device(device).synchronize()


_exports.declare(
    globals(),
    add=["__array_api_version__", "__array_namespace_info__"],
    omit=["Device", "get_device"],
)
