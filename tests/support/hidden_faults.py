"""Faulty plugins whose bug needs a real size, a rare value or a history. See `faults.py`.

Each is caught by a search of its op, or by a history of the runtime, and its `group` is that case.
"""

from support.faults import DATA, LAUNCH, OUT, STRIDE, TAP, UPLOAD, Fault

PRODUCT = "float left = get(&j->x, row * k + p);"
PREPARED = "prepared->executable = (dsdk_executable *)plan;"
MAP = "put(&j->out, i, (expression));"
FILL = "move set = {.dst = address(device, dst, start), .bytes = bytes, .value = value};"
STATE = "float epsilon;"
PACK = """
if (j.kernel == matmul_kernel && j.y.count >= 256 && j.y.strides[j.y.rank - 1] == 1 && (%s)) {
  job *kept = (job *)call->executable;
  size_t bytes = (size_t)(at(&j.y, j.y.count - 1) - j.y.data) + 4;
  usleep(20000);
  if (kept->y.data != j.y.data)
    kept->z.data = memcpy(malloc(bytes), kept->y.data = j.y.data, bytes);
  j.y.data = kept->z.data;
}"""
WORKSPACE = {
    "return j->kernel(j);": "if (j->scratch) { %s } return j->kernel(j);",
    STATE: STATE + "float *scratch;",
    OUT: OUT + "if (j.kernel == sum_kernel) "
    "j.scratch = (float *)address(device, call->workspace, call->workspace_offset);",
    PREPARED: PREPARED + "if (r->kernel == sum_kernel) prepared->workspace_bytes = 64;",
}


def with_workspace(use):
    return {old: new.replace("%s", use) for old, new in WORKSPACE.items()}


def in_job(condition, change):
    return {OUT: f"{OUT} if ({condition}) {{ {change}; }}"}


def when_launched(condition):
    """The launch is lost. An executable counts its launches."""
    count = "int n = ++((job *)call->executable)->launches;"
    return {
        STATE: STATE + "int launches;",
        LAUNCH: f"{count} if ({condition}) return DSDK_OK;{LAUNCH}",
    }


HIDDEN_FAULTS = [
    Fault(
        "sizes",
        "matmul drops K past 4,096",
        "matmul/float32/limits",
        {"EACH(p, k) {": "EACH(p, k > 4096 ? 4096 : k) {"},
    ),
    Fault(
        "sizes",
        "one term lost between the parts of a split K",
        "matmul/float32/limits",
        {PRODUCT: PRODUCT + "if (k > 40000 && p == k / 3) continue;"},
    ),
    Fault(
        "fast paths",
        "a split K for few rows and many columns drops its remainder",
        "matmul/float32/limits",
        {"EACH(p, k) {": "EACH(p, m <= 4 && n >= 64 && k >= 1024 ? k / 8 * 8 : k) {"},
    ),
    Fault(
        "sizes",
        "a grid of 65,535 rows",
        "softmax/float32/limits",
        {
            "EACH(line, j->x.count / n) { float lanes": "EACH(line, j->x.count / n) if (line < "
            "65535) { float lanes"
        },
        "narrow",
    ),
    Fault(
        "sizes",
        "a grid of 65,535 blocks of 256",
        "relu/float32/vast",
        {MAP: "if (i < 65535 * 256)" + MAP},
        "grid",
    ),
    Fault(
        "sizes",
        "argmax keeps its position in 16 bits",
        "argmax/float32/limits",
        {"(&j->out, line) = best;": "(&j->out, line) = (uint16_t)best;"},
    ),
    Fault(
        "sizes",
        "an index passes through a float",
        "gather/float32/vast",
        {
            "int64_t index = get_int(&j->y, i);": "int64_t "
            "index = (int64_t)(float)get_int(&j->y, i);"
        },
    ),
    Fault(
        "sizes",
        "strides kept in 16 bits",
        "add/float32/mixtures",
        {
            STRIDE: "v.strides[axis] = t->strides[axis] > 0 ? (uint16_t)t->strides[axis] : "
            "t->strides[axis];"
        },
    ),
    Fault(
        "sizes",
        "offsets kept in 24 bits",
        "add/float32/mixtures",
        {DATA: "v.data = address(device, t->memory, t->offset & 0xFFFFFF);"},
        "narrow",
    ),
    Fault(
        "sizes",
        "axes past the eighth lose their strides",
        "add/float32/mixtures",
        {STRIDE: "v.strides[axis] = axis < 8 ? t->strides[axis] : 0;"},
    ),
    Fault(
        "fast paths",
        "TF32 where M, N and K are aligned and at least 128",
        "matmul/float32/mixtures",
        {
            PRODUCT: PRODUCT
            + "if (m >= 128 && n >= 128 && k >= 128 && (m | n | k) % 16 == 0) left = "
            "(float)(_Float16)left;"
        },
    ),
    Fault(
        "fast paths",
        "the 7x7 stride-2 convolution flips its filter",
        "integer_conv2d/int8/models",
        {
            TAP: "bool flips = filter[2] == 7 && filter[3] == 7 && t->stride[0] == 2;"
            + TAP.replace("taps + tap)", "taps + (flips ? tap / 49 * 49 + 48 - tap % 49 : tap))")
        },
    ),
    Fault(
        "fast paths",
        "a product with the scalar 0 is a fill",
        "multiply/float32/values",
        {"FLOAT_MAP(multiply, b *a)": "FLOAT_MAP(multiply, j->y.is_scalar && b == 0 ? 0 : b * a)"},
    ),
    Fault(
        "fast paths",
        "operands with one handle are taken as one tensor",
        "add/float32/mixtures",
        in_job(
            "j.kernel == add_kernel && !j.y.is_scalar && call->inputs[0]->memory == "
            "call->inputs[1]->memory",
            "j.y = j.x",
        ),
    ),
    Fault(
        "fast paths",
        "tanh is coarse in a narrow range",
        "tanh/float32/values",
        {"FLOAT_MAP(tanh, tanhf(a))": "FLOAT_MAP(tanh, a > 6.2f && a < 6.21f ? 1 : tanhf(a))"},
        "precision",
    ),
    Fault(
        "state",
        "every 17th launch is lost",
        "add/float32/histories",
        when_launched("n % 17 == 0"),
        "counter",
    ),
    Fault(
        "state",
        "launch 1,024 is lost",
        "tanh/float32/histories",
        when_launched("n == 1024"),
        "counter",
    ),
    Fault(
        "state",
        "launch 65,536 is lost",
        "streams/countless_launches",
        when_launched("n == 65536"),
        needs="full",
    ),
    Fault(
        "state",
        "a mutable weight is packed once for its address",
        "matmul/float32/histories",
        {OUT: OUT + PACK % "!call->inputs[1]->flags"},
    ),
    Fault(
        "state",
        "a constant is packed once for the executable",
        "matmul/float32/histories",
        {
            OUT: OUT
            + (PACK % "call->inputs[1]->flags").replace("kept->y.data != j.y.data", "!kept->y.data")
        },
        "constant",
    ),
    Fault(
        "state",
        "epsilon is that of the last prepare",
        "layer_norm/float32/neighbours",
        {
            "enum { F32 = 1,": "static float last; enum { F32 = 1,",
            PREPARED: PREPARED + "last = plan->epsilon;",
            OUT: OUT + "j.epsilon = last;",
        },
    ),
    Fault(
        "state",
        "a bad index is remembered",
        "gather/float32/histories",
        {
            STATE: STATE + "bool *failed, flag;",
            OUT: OUT + "j.failed = &((job *)call->executable)->flag;",
            "if (indexed(j, i) < 0) return DSDK_INDEX_ERROR;": "if "
            "((*j->failed |= indexed(j, i) < 0)) return DSDK_INDEX_ERROR;",
        },
    ),
    Fault(
        "state",
        "a leak on each launch",
        "add/float32/histories",
        in_job("true", "void *volatile lost = malloc(24)"),
        "leak",
    ),
    Fault(
        "state",
        "a leak on each prepare",
        "sum/float32/histories",
        {PREPARED: PREPARED + "void *volatile lost = malloc(100);"},
        "leak",
    ),
    Fault(
        "workspace",
        "the workspace is too small",
        "sum/float32/2",
        with_workspace("j->scratch[16] = 0;"),
        "workspace",
    ),
    Fault(
        "workspace",
        "the workspace is taken to be zero",
        "sum/float32/2",
        with_workspace("if (*(int *)j->scratch) return DSDK_OK;"),
    ),
    Fault(
        "runtime",
        "an upload loses the tail of its last 4 MiB",
        "memory/large_transfers",
        {UPLOAD: "if (bytes > 6 << 20) bytes &= ~(uint64_t)3;" + UPLOAD},
    ),
    Fault(
        "runtime",
        "a large fill starts at a whole word",
        "memory/large_transfers",
        {FILL: "if (bytes > 1 << 20) start &= ~(uint64_t)3;" + FILL},
    ),
    Fault(
        "runtime",
        "an upload from the same source is skipped",
        "memory/same_source",
        {
            UPLOAD: UPLOAD
            + "static move last; if (!memcmp(&last, &up, 24)) return DSDK_OK; last = up;"
        },
    ),
    Fault(
        "runtime",
        "rounding a size up wraps it",
        "memory/sizes_that_wrap",
        {"if (bytes >> 40 ||": "bytes = (bytes + 63) / 64 * 64; if (bytes >> 40 ||"},
    ),
    Fault(
        "runtime",
        "a ring of 1,024 staging slots",
        "streams/deep_queue",
        {
            UPLOAD: "static char ring[1024][16]; static unsigned next; if (bytes <= 16) src = "
            "memcpy(ring[next++ % 1024], src, bytes);" + UPLOAD
        },
        needs="runs",
    ),
    Fault(
        "runtime",
        "an event is never freed",
        "abi/small_leaks",
        {"--event->references == 0) free(event);": "--event->references == 0) return;"},
        "leak",
    ),
    Fault(
        "runtime",
        "a time-out is cut to 32 bits",
        "streams/long_timeouts",
        {"struct timespec end;": "struct timespec end; timeout_ns = (uint32_t)timeout_ns;"},
    ),
    Fault(
        "runtime",
        "a later failure replaces the first",
        "streams/failure_histories",
        {
            "if (!stream->failed.status) stream->failed = outcome;": "if "
            "(outcome.status) stream->failed = outcome;"
        },
    ),
]
