"""Extents that change from one run of a program to the next."""

from device_sdk.symbolic.integers import Symbols as Symbols
from device_sdk.symbolic.integers import SymInt as SymInt
from device_sdk.symbolic.integers import example as example
from device_sdk.symbolic.integers import key as key
from device_sdk.symbolic.integers import quotient as quotient
from device_sdk.symbolic.integers import same as same
from device_sdk.symbolic.integers import simplified as simplified
from device_sdk.symbolic.reals import SymFloat as SymFloat
from device_sdk.symbolic.recipes import VALUES as VALUES
from device_sdk.symbolic.recipes import Deferred as Deferred
from device_sdk.symbolic.recipes import Input as Input
from device_sdk.symbolic.recipes import Recipe as Recipe
from device_sdk.symbolic.recipes import substitute as substitute
from device_sdk.symbolic.recipes import symbols_of as symbols_of
