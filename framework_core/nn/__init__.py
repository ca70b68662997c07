"""Modules: layers, activations, losses, and the base class of models."""

from framework_core.core import exports as _exports
from framework_core.nn import init as init
from framework_core.nn.layers import BatchNorm as BatchNorm
from framework_core.nn.layers import Conv2d as Conv2d
from framework_core.nn.layers import Embedding as Embedding
from framework_core.nn.layers import LayerNorm as LayerNorm
from framework_core.nn.layers import Linear as Linear
from framework_core.nn.layers import MultiheadAttention as MultiheadAttention
from framework_core.nn.module import Module as Module
from framework_core.nn.module import Sequential as Sequential
from framework_core.nn.stateless import GELU as GELU
from framework_core.nn.stateless import AvgPool2d as AvgPool2d
from framework_core.nn.stateless import BCEWithLogitsLoss as BCEWithLogitsLoss
from framework_core.nn.stateless import CrossEntropyLoss as CrossEntropyLoss
from framework_core.nn.stateless import Dropout as Dropout
from framework_core.nn.stateless import Flatten as Flatten
from framework_core.nn.stateless import HuberLoss as HuberLoss
from framework_core.nn.stateless import L1Loss as L1Loss
from framework_core.nn.stateless import LeakyReLU as LeakyReLU
from framework_core.nn.stateless import MaxPool2d as MaxPool2d
from framework_core.nn.stateless import MSELoss as MSELoss
from framework_core.nn.stateless import ReLU as ReLU
from framework_core.nn.stateless import Sigmoid as Sigmoid
from framework_core.nn.stateless import SiLU as SiLU
from framework_core.nn.stateless import Softmax as Softmax
from framework_core.nn.stateless import Tanh as Tanh

_exports.declare(globals(), add=["init"])
