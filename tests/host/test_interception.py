"""Frameworks in one process keep their own interceptors."""

import numpy as np

import framework_core as fc
from device_sdk.host import Array, get_device, ops, transfer
from device_sdk.host.interception import EVERY_OP, intercepting, set_interceptor


def test_an_interceptor_gets_only_the_ops_of_its_class():
    class Other(Array):
        pass

    set_interceptor(Other, lambda name, operands, keywords, flags: name)
    x, other = fc.ones(2), transfer.from_host(Other, get_device(), np.ones(2))
    x.requires_grad, other._tracker = True, "tracked"
    fc.sum(x * x).backward()
    assert (x.grad.tolist(), ops.bind("negative", Other)(other)) == ([2, 2], "negative")
    with intercepting(EVERY_OP, EVERY_OP):
        assert transfer.read(ops.bind("negative", Array)(other)).tolist() == [-1, -1]
