"""Lists what a piece of Python code names: its variables, and the attributes that it takes of them.

It does not interpret the code. Every instruction that is not named here is reported as unknown, so
a new Python version can make a function unproven, but not wrong.
"""

import dis
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal

#: These compute from values that are on the stack, through those values' special methods alone.
_CONTAINED = frozenset(
    """
    BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP BUILD_LIST BUILD_MAP
    BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_KW CHECK_EXC_MATCH
    CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_SUBSCR DICT_MERGE
    DICT_UPDATE END_FOR END_SEND FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_ITER
    GET_LEN GET_YIELD_FROM_ITER INTRINSIC_LIST_TO_TUPLE INTRINSIC_STOPITERATION_ERROR
    INTRINSIC_UNARY_POSITIVE JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD
    JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE
    LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_FAST_AND_CLEAR LOAD_SPECIAL
    MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_MAPPING MATCH_SEQUENCE POP_EXCEPT POP_ITER
    POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE
    POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PUSH_EXC_INFO RAISE_VARARGS RERAISE RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE
    STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE
    UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
    """.split()  # noqa: SIM905
)
_IGNORED = frozenset(("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL"))
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_SYNONYMS = {
    "DELETE_ATTR": "STORE_ATTR",
    "DELETE_DEREF": "STORE_DEREF",
    "DELETE_FAST": "STORE_FAST",
    "DELETE_GLOBAL": "STORE_GLOBAL",
    "LOAD_FAST_BORROW": "LOAD_FAST",
    "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
}

#: `value` is whatever an expression gave, and `identity` is an `is`.
Scope = Literal["global", "variable", "constant", "import", "value", "identity", "unknown"]


@dataclass(slots=True)
class Use:
    """Such as `self.layer.weight`: a name, and the attributes that are taken straight from it."""

    scope: Scope
    name: Any
    line: int | None
    path: tuple[str, ...] = ()
    stores: bool = False  # to the last of those names
    #: If it is called with nothing but uses, those; they are then not listed themselves.
    #: Likewise those operands of an `is` that are uses.
    arguments: "list[Use] | None" = None


@dataclass(slots=True)
class Listing:
    uses: list[Use] = field(default_factory=list)
    by_line: dict[int | None, list[Use]] = field(default_factory=dict)
    #: The variables that it assigns, or that code defined within it does.
    assigned: set[str] = field(default_factory=set)


def _steps(code: CodeType) -> Iterator[tuple[str, Any, int | None, bool]]:
    """An operation, its argument, its line, and whether a jump leads there."""
    is_target = False
    for x in dis.get_instructions(code):
        line, is_target = x.positions and x.positions.lineno, is_target or x.is_jump_target
        if x.opname in _IGNORED:
            continue
        name = x.argrepr if x.opname == "CALL_INTRINSIC_1" else _SYNONYMS.get(x.opname, x.opname)
        for pair in (
            zip(_PAIRS[name], x.argval, strict=True) if name in _PAIRS else [(name, x.argval)]
        ):
            yield *pair, line, is_target
            is_target = False


def _has_plain_fields(use: Use) -> bool:
    """Whether it is a text whose `format` takes no attribute, as "{0.name}" would."""
    is_text = use.scope == "constant" and isinstance(use.name, str)
    return is_text and not re.search(r"\{[^}:]*\.", use.name)


def listing(code: CodeType) -> Listing:
    """Code objects may be equal, and yet differ in their lines."""
    return _listing(code, code.co_linetable)


@functools.lru_cache(maxsize=4096)
def _listing(code: CodeType, lines: bytes) -> Listing:
    found, cells = Listing(), (*code.co_cellvars, *code.co_freevars)
    top: list[Use] = []  # the uses whose values are known to be on top of the stack
    for name, argument, line, is_target in _steps(code):
        top, before = [], [] if is_target else top
        if name in ("LOAD_ATTR", "STORE_ATTR"):
            if before and argument == "format" and _has_plain_fields(before[-1]):
                continue
            if not before or before[-1].scope == "constant":
                before = []
                found.uses.append(Use("value", None, line))
            found.uses[-1].path += (argument,)
            found.uses[-1].stores = name == "STORE_ATTR"
            top = before if name == "LOAD_ATTR" else []
        elif name == "LOAD_FAST" and argument in cells:
            pass  # the cell itself, for a closure
        elif name in ("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_CONST"):
            scopes: dict[str, Scope] = {"LOAD_GLOBAL": "global", "LOAD_CONST": "constant"}
            found.uses.append(Use(scopes.get(name, "variable"), argument, line))
            top = [*before, found.uses[-1]]
            if isinstance(argument, CodeType):
                found.assigned |= listing(argument).assigned & set(argument.co_freevars)
        elif name in ("STORE_FAST", "STORE_DEREF"):
            found.assigned.add(argument)
            if name == "STORE_DEREF":
                found.uses.append(Use("variable", argument, line, stores=True))
        elif name == "STORE_GLOBAL":
            found.uses.append(Use("global", argument, line, stores=True))
        elif name in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            found.uses.append(Use("value", None, line, (argument,)))
        elif name == "IMPORT_NAME" and len(before) > 1 and before[-2].name == 0:  # not relative
            found.uses.append(Use("import", argument, line))
        elif name == "CALL" and 0 < argument < len(before):
            before[-1 - argument].arguments = before[-argument:]
            del found.uses[-argument:]
        elif name == "IS_OP":
            operands = before[-2:]
            found.uses[len(found.uses) - len(operands) :] = [
                Use("identity", None, line, arguments=operands)
            ]
        elif name not in _CONTAINED:
            found.uses.append(Use("unknown", name, line))
    for use in found.uses:
        found.by_line.setdefault(use.line, []).append(use)
    return found
