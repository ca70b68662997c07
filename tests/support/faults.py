"""Faulty plugins. Each is the specimen with an edit that gives it a bug which backends really have.

`group` is the op, area or case in which the suite must fail it. `hint` is a part of the diagnosis.
"""

from typing import NamedTuple

KINDS = (
    "strides",
    "empty or 0-d",
    "32-bit overflow",
    "released early",
    "missing wait",
    "ambient context",
    "tails",
    "inner overflow",
    "NaN dropped",
    "offsets",
    "unaligned",
    "old contents",
    "half accumulator",
    "lanes",
    "bad index",
    "integers",
    "aliasing",
    "one-pass variance",
    "duplicate indices",
    "scalars",
    "rank limit",
    "crash",
    "hang",
    "hygiene",
    "failures",
    "precision",
    "records",
    "clock",
    "wiring",
    "constants",
    "compilation",
    "definitions",
    "int8 rounding",
    "int8 range",
    "int8 sums",
    "channels",
    "zero points",
)


class Fault(NamedTuple):
    kind: str
    name: str
    group: str
    edits: dict[str, str]
    hint: str = ""
    needs: str = ""  # "huge" if only that flag can show it; "runs" for a race

    @property
    def options(self):
        return {"compiler": "too"} if self.group.startswith("graph") else {}


STRIDE = "v.strides[axis] = t->strides[axis];"
DATA = "v.data = address(device, t->memory, t->offset);"
OUT = "j.out = view_of(device, call->outputs[0]);"
LAUNCH = "return enqueue(call->stream, run_job, &j, sizeof j, sink);"
UPLOAD = "move up = {.dst = address(device, dst, offset), .src = src, .bytes = bytes};"
DOWNLOAD = "move down = {.dst = dst, .src = address(device, src, offset), .bytes = bytes};"
SCALAR = "memcpy(v.scalar, t->scalar, t->dtype.bits / 8);"
TOTALS = "float *totals = calloc((size_t)j->out.count, sizeof *totals);"
RANGE = "if (index < 0 || index >= n) return -1;"
DECODE = "return (char *)(uintptr_t)(memory ^ device->key) + offset;"
OPENED = "**device = (dsdk_device){.host = plugin->host, .key = (uint64_t)(index + 1) << 53};"
STAMP = "record.start = began;"
SESSION = "if (session && session == device->trace.session) keep(device, record);"
COLLECT = "*dropped = drain(device, collector);"
CLOCK = "*ticks = ticks_now();"
INNER = "source inner = {INNER, 0, places[value] + (int64_t)t->offset};"
GROW = "code->workspace_bytes += (uint64_t)(total + 15) / 16 * 16;"
READ = "*v = view_of(device, call->inputs[from.number]);"
WRITE = "if (from.kind == OUTPUT) *v = view_of(device, call->outputs[from.number]);"
SCRATCH = "char *scratch = address(device, call->workspace, call->workspace_offset);"
PROGRESS = "status = compilation->progress(compilation->context, (n + 1.0) / graph->node_count);"
PACK = "pack(device, graph->call->inputs[i], id)"
STORE = "compilation->store(compilation->context, code, bytes);"
RESOLVE = "resolve(&code->code[i].job, code->code[i].kernel);"
DENSE = "EACH(a, {0}.rank) {0}.strides[a] = after(&{0}, a);"
ROUND = "steps = nearbyintf(steps) + zero;"
TERM = "total += (u - left_zero) * (w - right_zero);"
TAP = "sum += (pixel - origin) * (whole(&t->in[WEIGHT], f * taps + tap) - filter_zero);"
CHANNEL = "int64_t channel = position_on(t->result, 1, i);"
ROUNDERS = ("quantize", "dynamic_quantize", "quantized_linear", "quantized_conv2d")
MATRIX_PRODUCTS = ("integer_matmul", "quantized_linear")
CONVOLUTIONS = ("integer_conv2d", "quantized_conv2d")

FAULTS = []


def faults_of(kind):
    """The function that adds faults of one kind.

    Given several groups, it adds one for each, whose cases must catch the edit by themselves.
    """

    def add(name, group, *fields, **named):
        names = {group: name} if isinstance(group, str) else {x: f"{name} in {x}" for x in group}
        FAULTS.extend(Fault(kind, text, x, *fields, **named) for x, text in names.items())

    return add


def in_pairs(total, first, second, first_zero, second_zero, last):
    """Sums as x86's pmaddubsw makes them: two products of uint8 and int8, held to 16 bits."""
    return (
        f"int32_t p = {first}, q = {second}; pair += p * q;"
        f"{total} += {first_zero} * {second_zero} - p * {second_zero} - q * {first_zero};"
        f"if (++held % 2 == 0 || held == {last}) {{"
        "  if (t->in[X].dtype.code == DSDK_UINT && t->in[WEIGHT].dtype.code == DSDK_INT)"
        "    pair = pair > 32767 ? 32767 : pair < -32768 ? -32768 : pair;"
        f"  {total} += pair; pair = 0; }}"
    )


add = faults_of("strides")
add("input taken as dense", "add", {OUT: OUT + "if (!j.x.is_scalar)" + DENSE.format("j.x")})
add("output taken as dense", "add", {OUT: OUT + DENSE.format("j.out")})
add(
    "negative strides made positive", "relu", {STRIDE: "v.strides[axis] = llabs(t->strides[axis]);"}
)
add(
    "zero stride taken as one",
    "add",
    {STRIDE: "v.strides[axis] = t->strides[axis] || t->flags ? t->strides[axis] : 1;"},
)
add(
    "weight of layer norm taken as dense",
    "layer_norm",
    {"j->y.data ? get(&j->y, k) : 1": "j->y.data ? ((float *)j->y.data)[k] : 1"},
)
add(
    "copy's fast path forgets the source", "copy", {"&& j->x.strides[0] == 1": "&& !j->x.is_scalar"}
)

add = faults_of("empty or 0-d")
add(
    "matmul over nothing writes nothing",
    "matmul",
    {"enum { TILE = 16 };": "enum { TILE = 16 }; if (!j->x.count) return DSDK_OK;"},
    "empty",
)
add(
    "sum of nothing writes nothing",
    "sum",
    {TOTALS: "if (!j->x.count) return DSDK_OK;" + TOTALS},
    "empty",
)
add(
    "a 0-d tensor counts as empty",
    "tanh",
    {".count = dsdk_element_count(t)": ".count = t->rank ? dsdk_element_count(t) : 0"},
)

add = faults_of("32-bit overflow")
add(
    "count cut to int32",
    "copy",
    {".count = dsdk_element_count(t)": ".count = dsdk_element_count(t) & INT32_MAX"},
    "32-bit",
    "huge",
)
add(
    "operand offset cut to 32 bits",
    "relu",
    {DATA: "v.data = address(device, t->memory, (uint32_t)t->offset);"},
    "32 bits",
    "huge",
)
add(
    "copy offsets cut to 32 bits",
    "memory",
    {DECODE: DECODE.replace("+ offset", "+ (uint32_t)offset")},
    "",
    "huge",
)

add = faults_of("released early")
add(
    "uploads share one staging buffer",
    "streams",
    {
        UPLOAD: "static char shared[4096]; if (bytes <= 4096) src = memcpy(shared, src, bytes);"
        + UPLOAD
    },
)
add(
    "queued kernel keeps the pointer to a scalar",
    "add",
    {"v.is_scalar = true;": "v.data = (char *)t->scalar;"},
)
add(
    "queued kernels share one argument block",
    "add",
    {
        "job *j = arguments;": "job *j = *(job **)arguments;",
        LAUNCH: "job *kept = (job *)call->executable; *kept = j;"
        "return enqueue(call->stream, run_job, &kept, sizeof kept, sink);",
    },
)
add(
    "imported memory released at once",
    "memory",
    {
        "imports = entry;": "imports = entry; release(owner);",
        "if (found) found->release(found->owner);": "",
    },
)

add = faults_of("missing wait")
add(
    "download does not wait its turn",
    "streams",
    {"return enqueue(stream, run_move, &down, sizeof down, sink);": "return run_move(&down);"},
)
add(
    "small uploads jump the queue",
    "streams",
    {UPLOAD: UPLOAD + "if (bytes <= 16) return run_move(&up);"},
)
add(
    "fill does not wait its turn",
    "streams",
    {"return enqueue(stream, run_move, &set, sizeof set, sink);": "return run_move(&set);"},
)
add(
    "kernel runs at launch",
    "tanh",
    {LAUNCH: "if (j.kernel == tanh_kernel) return run_job(&j);" + LAUNCH},
)
add(
    "order_after does nothing",
    "streams",
    {"return push(stream, (task){.awaits = event}, NULL, 0);": "return DSDK_OK;"},
)
add(
    "event complete when recorded",
    "streams",
    {"(dsdk_event){.references = 2}": "(dsdk_event){.references = 2, .complete = 1}"},
)
add(
    "time-out reported as success",
    "streams",
    {"return done ? DSDK_OK : DSDK_TIMEOUT;": "return DSDK_OK;"},
)
add(
    "event reads its stream's counter",
    "streams",
    {
        "int references;": "int references; dsdk_stream *stream; uint64_t ticket;",
        "(dsdk_event){.references = 2}": (
            "(dsdk_event){.references = 2, .stream = stream, .ticket = stream->queued + 1}"
        ),
        "reach(&event->complete, 1, timeout_ns)": (
            "reach(&event->stream->finished, event->ticket, timeout_ns)"
        ),
    },
)
add(
    "waits ignore their time-out",
    "streams",
    {"struct timespec end;": "struct timespec end; timeout_ns = 1000000000000;"},
)

add = faults_of("ambient context")
add(
    "device bound to the thread that opened it",
    "threads",
    {
        "struct dsdk_device {": "struct dsdk_device { pthread_t owner;",
        OPENED: OPENED + "(*device)->owner = pthread_self();",
        "if (bytes >> 40": "if (!pthread_equal(device->owner, pthread_self())) {"
        'return dsdk_fail(sink, DSDK_FAILED, "invalid context"); } if (bytes >> 40',
    },
)
add(
    "the device used last is current",
    "devices",
    {
        "struct dsdk_plugin {": "static uint64_t current; struct dsdk_plugin {",
        "*memory = (uintptr_t)pointer ^ device->key;": (
            "*memory = (uintptr_t)pointer ^ (current = device->key);"
        ),
        "void *pointer = address(device, memory, 0);": (
            "void *pointer = (void *)(uintptr_t)(memory ^ current);"
        ),
    },
)
add(
    "peer copy reads from the wrong device",
    "devices",
    {"address(peer, src, src_offset)": "address(device, src, src_offset)"},
)
add(
    "one instance's host serves all",
    "abi",
    {
        "struct dsdk_plugin {": "static const dsdk_host *the_host; struct dsdk_plugin {",
        "(*plugin)->host = host;": "(*plugin)->host = the_host = host;",
        "plugin->host->deallocate(plugin->host->context, plugin);": (
            "the_host->deallocate(the_host->context, plugin);"
        ),
    },
)
add(
    "streams share a kernel's scratch",
    "softmax",
    {"float lanes[LANES], sum = 0;": "float lanes[LANES]; static volatile float sum; sum = 0;"},
    "",
    "runs",
)

add = faults_of("tails")
add("partial tile dropped", "matmul", {"(n + TILE - 1) / TILE": "(n < TILE ? 1 : n / TILE)"})
add(
    "partial tile written whole",
    "matmul",
    {"EACH(c, width) put(": "EACH(c, row + 1 == j->out.count / n ? TILE : width) put("},
)
add(
    "inner loop unrolled by four with no tail",
    "matmul",
    {"EACH(p, k) {": "EACH(p, k < 32 ? k : k / 4 * 4) {"},
)
add(
    "vector loop overruns",
    "less",
    {"EACH(i, j->out.count) *at(": "EACH(i, (j->out.count + 3) / 4 * 4) *at("},
)
add(
    "download rounds up to words",
    "memory",
    {DOWNLOAD: DOWNLOAD + "down.bytes = (bytes + 3) / 4 * 4;"},
)

add = faults_of("inner overflow")
add(
    "GELU's tanh from exp",
    "gelu_tanh",
    {"tanhf(cubic(a))": "(float)(expm1f(2 * cubic(a)) / (expm1f(2 * cubic(a)) + 2.0))"},
    "overflow",
)
add(
    "sigmoid as exp over one plus exp",
    "sigmoid",
    {"1 / (1 + expf(-a))": "expf(a) / (1 + expf(a))"},
    "overflow",
)
add("softmax without the maximum", "softmax", {"float peak = lanes[0];": "float peak = 0;"})

add = faults_of("NaN dropped")
add("clip by fminf and fmaxf", "clip", {"smaller(larger(a, b), c)": "fminf(fmaxf(a, b), c)"}, "NaN")
add("relu compares the wrong way", "relu", {"a < 0 ? 0 : a": "a > 0 ? a : 0"}, "NaN")
add("maximum keeps one side's NaN", "maximum", {"a > b || a != a ? a : b": "a > b ? a : b"}, "NaN")
add("max by fmaxf", "max", {"larger(get(&j->out,": "fmaxf(get(&j->out,"})
add("argmax passes over NaN", "argmax", {"|| (value != value && top == top)": ""})

add = faults_of("offsets")
add("offset ignored", "tanh", {DATA: "v.data = address(device, t->memory, 0);"})
add(
    "second operand read at the first's offset",
    "add",
    {
        OUT: OUT + "if (j.y.data && !j.y.is_scalar && !j.x.is_scalar) {"
        "j.y.data += call->inputs[0]->offset - call->inputs[1]->offset; }"
    },
)
add(
    "download ignores its offset",
    "memory",
    {"address(device, src, offset)": "address(device, src, 0)"},
)
add(
    "copy swaps its offsets",
    "memory",
    {
        "dst, dst_offset, device, src, src_offset, bytes": (
            "dst, src_offset, device, src, dst_offset, bytes"
        )
    },
)

add = faults_of("unaligned")
add(
    "operand offset rounded to 16 bytes",
    "negative",
    {DATA: "v.data = address(device, t->memory, t->offset & ~15ull);"},
)
add(
    "fill starts at a word",
    "memory",
    {"address(device, dst, start)": "address(device, dst, start & ~3ull)"},
)
add(
    "byte tensors start at a word",
    "copy",
    {DATA: "v.data = address(device, t->memory, t->offset & ~3ull);"},
)

add = faults_of("old contents")
add(
    "matmul scales the old output by a beta of 0",
    "matmul",
    {
        "tile * TILE + c, sums[c]);": (
            "tile * TILE + c, sums[c] + 0 * get(&j->out, row * n + tile * TILE + c));"
        )
    },
)
add("max starts from the output", "max", {"EACH(i, j->out.count) put(&j->out, i, -INFINITY);": ""})
add(
    "scatter_add assumes that it runs in place",
    "scatter_add",
    {
        "KERNEL(scatter_add) { EACH(i, j->out.count) put(&j->out, i, get(&j->x, i));": (
            "KERNEL(scatter_add) {"
        )
    },
)

add = faults_of("half accumulator")
add(
    "mean accumulates in the operand's type",
    "mean",
    {
        "totals[target(j, i)] += get(&j->x, i);": (
            "{ float *t = &totals[target(j, i)]; *t += get(&j->x, i);"
            "if (j->x.dtype.bits == 16) *t = (_Float16)*t; }"
        )
    },
)
add(
    "mean stores the sum before dividing",
    "mean",
    {
        "put(&j->out, i, totals[i] / divisor);": (
            "{ put(&j->out, i, totals[i]); put(&j->out, i, get(&j->out, i) / divisor); }"
        )
    },
)
add(
    "matmul accumulates in float16",
    "matmul",
    {
        "EACH(p, k) {": "EACH(p, k) {"
        "if (j->x.dtype.bits == 16) EACH(c, width) sums[c] = (_Float16)sums[c];"
    },
)

add = faults_of("lanes")
add("tree stops a level early", "softmax", {"half > 0;": "half > 1;"})
add(
    "each lane reads one element",
    "softmax",
    {"EACH(k, n) lanes[k % LANES] =": "EACH(k, n < LANES ? n : LANES) lanes[k % LANES] ="},
)
add(
    "without a barrier, levels of the tree run out of order",
    "softmax",
    {
        "int half = LANES / 2; half > 0; half /= 2": "int step = 0, half = 64; half > 0;"
        "half = ++step == 1 ? 128 : step == 2 ? 32 : half / 2"
    },
)
add(
    "idle lanes hold 0, not the identity",
    "softmax",
    {"lanes[lane] = -INFINITY;": "lanes[lane] = 0;"},
)

add = faults_of("bad index")
add(
    "index clamped in silence",
    "gather",
    {RANGE: "index = index < 0 ? 0 : index >= n ? n - 1 : index;"},
    "out of range",
)
add("upper bound off by one", "scatter_add", {"index >= n)": "index > n)"})
add(
    "lower bound unchecked",
    "gather",
    {RANGE: "if (index >= n) return -1;index = index < 0 ? 0 : index;"},
)
add(
    "index narrowed before the check",
    "gather",
    {"int64_t index = get_int(&j->y, i);": "int32_t index = (int32_t)get_int(&j->y, i);"},
)
add("negative indices refused", "gather", {"if (index < 0) index += n;": ""})

add = faults_of("integers")
add("abs through float", "abs", {"llabs(a)": "(int64_t)fabsf((float)a)"}, "through a float")
add("division truncates", "floor_divide", {"- (a % b && (a < 0) != (b < 0))": ""})
add(
    "shift count masked as the hardware does",
    "bitwise_left_shift",
    {"b < 0 || b > 31 ? 0 : (uint64_t)a << b": "(uint64_t)a << (b & 31)"},
)

add = faults_of("aliasing")
add(
    "cast rounds its source in place",
    "cast",
    {
        "KERNEL(cast) {": "KERNEL(cast) { if (j->out.dtype.bits == 16) {"
        "EACH(i, j->x.count) put(&j->x, i, (_Float16)get(&j->x, i)); }"
    },
    "input",
)
add(
    "softmax uses the output as scratch, then reads the input",
    "softmax",
    {
        "float peak = lanes[0];": "float peak = lanes[0];"
        "EACH(k, n) put(&j->out, along(&j->x, j->axis, line, k), 0);"
    },
    "overwrites",
)
add(
    "add copies one operand to the output first",
    "add",
    {
        "FLOAT_MAP(add, a + b)": (
            "FLOAT_MAP(add, (put(&j->out, i, a), get(&j->out, i) + get(&j->y, i)))"
        )
    },
)

add = faults_of("one-pass variance")
add(
    "mean of squares minus square of mean",
    "layer_norm",
    {
        "powf(get(&j->x, row * n + k) - mean, 2)": "powf(get(&j->x, row * n + k), 2)",
        "variance /= n;": "variance = fmaxf(variance / n - mean * mean, 0);",
    },
)

add = faults_of("duplicate indices")
add(
    "updates race, and the last one wins",
    "scatter_add",
    {"get(&j->out, place) + get(&j->z, i)": "get(&j->x, place) + get(&j->z, i)"},
)

add = faults_of("scalars")
add(
    "scalar passed in half precision",
    "clip",
    {
        SCALAR: SCALAR + "if (t->dtype.bits == 32 && t->dtype.code == DSDK_FLOAT) {"
        "*(float *)v.scalar = (_Float16)*(float *)v.scalar; }"
    },
    "scalar",
)
add(
    "scalar cached in the executable",
    "add",
    {
        OUT: OUT + "job *kept = (job *)call->executable;"
        "if (kept->x.is_scalar) j.x = kept->x; if (kept->y.is_scalar) j.y = kept->y;"
        "kept->x = j.x; kept->y = j.y;"
    },
    "earlier launch",
)
add("fill takes four bytes of any scalar", "copy", {SCALAR: "memcpy(v.scalar, t->scalar, 4);"})
add("epsilon fixed at its usual value", "layer_norm", {"(float)attribute->float_value": "1e-5f"})

add = faults_of("rank limit")
add("four axes at most", "add", {"axis > 0; axis--": "axis > 0 && axis >= v->rank - 3; axis--"})
add("axes of a reduction in four bits", "sum", {"uint32_t reduced;": "uint32_t reduced : 4;"})

add = faults_of("crash")
add("absent bias dereferenced", "layer_norm", {"if (!t) return (view){0};": ""}, "crash")
add(
    "integer division by zero",
    "floor_divide",
    {"b ? a / b - (a % b && (a < 0) != (b < 0)) : 0": "a / b - (a % b && (a < 0) != (b < 0))"},
)
add(
    "assertion on a shape",
    "softmax",
    {"enum { LANES = 256 };": "enum { LANES = 256 }; if (j->x.count % 2) abort();"},
    "crash",
)
add(
    "driver calls exit",
    "abi",
    {
        'return dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "the specimen has no room for that much");': (
            "exit(0);"
        )
    },
    "crash",
)
add(
    "destructor uses what is gone",
    "abi",
    {
        "struct dsdk_plugin {": "static dsdk_device *volatile *volatile devices;"
        "__attribute__((destructor)) static void unload(void) { (*devices)->key = 0; }"
        "struct dsdk_plugin {"
    },
    "crash",
)

add = faults_of("hang")
add(
    "lock kept on an error path",
    "gather",
    {
        "if (done) stream->failed.status = DSDK_OK;": (
            "if (done && failed.status) return report(done, failed, sink);"
        )
    },
    "hang",
)
add(
    "stream's thread not woken to stop",
    "devices",
    {"stream->stop = true; pthread_cond_broadcast(&changed);": "stream->stop = true;"},
    "hang",
)

add = faults_of("hygiene")
add(
    "info written at the plugin's size", "abi", {"dsdk_write_struct(info, &ours);": "*info = ours;"}
)
add(
    "larger config refused",
    "abi",
    {"*count = 2;": "*count = 2; if (config->size != sizeof *config) return DSDK_FAILED;"},
)
add(
    "operands taken as an array of structs",
    "abi",
    {
        "view_of(device, call->inputs[1])": "view_of(device, call->inputs[1] ? "
        "call->inputs[0] + 1 : NULL)"
    },
)
add("extension version ignored", "abi", {"if (version != 1) return NULL;": ""})
add(
    "sink's capacity ignored",
    "abi",
    {
        'dsdk_fail(sink, DSDK_OUT_OF_MEMORY, "the specimen has no room for that much")': (
            'strcpy(sink->text, "the specimen has no room"), DSDK_OUT_OF_MEMORY'
        )
    },
)
add(
    "out of memory as a plain failure",
    "abi",
    {'DSDK_OUT_OF_MEMORY, "the specimen': 'DSDK_FAILED, "the specimen'},
)
add("one UUID for all devices", "abi", {"(uint8_t)(index + 1)": "1"})
add(
    "op's name misspelt",
    "abi",
    {'{"dsdk." #name,': '{#name[0] == \'n\' ? "dsdk.neg" : "dsdk." #name,'},
)
add("device memory never freed", "abi", {"free(found ? found : pointer);": "free(found);"})
add(
    "streams never freed",
    "abi",
    {"device->host->deallocate(device->host->context, stream);": ""},
    "leak",
)
add("executables never released", "add", {"launch, .release = release}": "launch}"}, "leak")

add = faults_of("failures")
add(
    "later success clears a failure",
    "streams",
    {"if (!stream->failed.status) stream->failed = outcome;": "stream->failed = outcome;"},
)
add("failure never cleared", "streams", {"if (done) stream->failed.status = DSDK_OK;": ""})
add("event forgets the failure", "streams", {"t->signals->failed = stream->failed;": ""})
add("failure stops at order_after", "streams", {"if (t->awaits) outcome = t->awaits->failed;": ""})
add("correlation id lost", "streams", {"sink->correlation_id = failed.id;": ""})

add = faults_of("precision")
add("expm1 as exp minus one", "expm1", {"expm1f(a)": "expf(a) - 1"})
add("ties round away from zero", "round", {"rintf(a)": "roundf(a)"})
add(
    "negation as zero minus x",
    "negative",
    {"FLOAT_MAP(negative, -a)": "FLOAT_MAP(negative, 0.0f - a)"},
    "sign of zero",
)
add(
    "subnormals flushed, undeclared",
    "add",
    {"FLOAT_MAP(add, a + b)": "FLOAT_MAP(add, fabsf(a + b) < 0x1p-126f ? (a + b) * 0 : a + b)"},
)
add(
    "TF32 products, undeclared",
    "matmul",
    {
        "float left = get(&j->x, row * k + p);": "float left = get(&j->x, row * k + p);"
        "uint32_t u; memcpy(&u, &left, 4); u &= ~0x1FFFu; memcpy(&left, &u, 4);"
    },
    "precision",
)
add(
    "true stored as all ones",
    "less",
    {"= get(&j->x, i) < get(&j->y, i);": "= -(get(&j->x, i) < get(&j->y, i));"},
)
add("argmax takes the last of a tie", "argmax", {"value > top": "value >= top"})

add = faults_of("records")
add(
    "copies are not recorded",
    "profiler/complete",
    {STAMP: STAMP + "if (function == run_move) return;"},
    "lost",
)
add(
    "launches are not recorded",
    "profiler/complete",
    {STAMP: STAMP + "if (function != run_move) return;"},
    "lost",
)
add(
    "every record is a copy's",
    "profiler/complete",
    {"function == run_move ? DSDK_TRACE_COPY : DSDK_TRACE_KERNEL": "DSDK_TRACE_COPY"},
)
add(
    "id cut to 32 bits",
    "profiler/complete",
    {".correlation_id = id}": ".correlation_id = (uint32_t)id}"},
    "mangled",
)
add(
    "the id of the call that was queued last",
    "profiler/by_time_of_queuing",
    {
        "struct dsdk_stream {": "static uint64_t latest; struct dsdk_stream {",
        "head.session =": "latest = head.id; head.session =",
        "t->function, t->id, began": "t->function, latest, began",
    },
)
add("each record kept twice", "profiler/complete", {SESSION: SESSION * 2}, "repeated")
add("stop does not stop", "profiler/only_while_started", {"device->trace.recording = false;": ""})
add(
    "stop discards what was not collected",
    "profiler/complete",
    {
        "static dsdk_status stop_trace(dsdk_device *device, dsdk_sink *sink) {": (
            "static dsdk_status stop_trace(dsdk_device *device, dsdk_sink *sink) {"
            "trace_forget(device);"
        )
    },
    "lost",
)
add(
    "start keeps older records",
    "profiler/only_while_started",
    {
        "uint64_t capacity, dsdk_sink *sink) { trace_forget(device);": (
            "uint64_t capacity, dsdk_sink *sink) {"
        )
    },
)
add(
    "recording is decided when work runs",
    "profiler/by_time_of_queuing",
    {SESSION: "if (function && device->trace.recording) keep(device, record);"},
)
add(
    "only the first stream is recorded",
    "profiler/every_stream",
    {
        "struct dsdk_device {": "struct dsdk_device { void *main;",
        "pthread_create(&(*stream)->thread,": (
            "if (!device->main) device->main = *stream; pthread_create(&(*stream)->thread,"
        ),
        "= trace_session(stream->device);": (
            "= stream == stream->device->main ? trace_session(stream->device) : 0;"
        ),
    },
    "lost",
)
add(
    "one switch for all devices",
    "profiler/per_device",
    {
        "struct entry {": "static bool on; struct entry {",
        "device->trace.recording ?": "on ?",
        "device->trace.recording = true;": "on = true;",
        "device->trace.recording = false;": "on = false;",
    },
)
add("capacity ignored", "profiler/capacity", {"t->waiting >= t->room": "0"})
add("capacity off by one", "profiler/capacity", {">= t->room": "> t->room"})
add("drops are not counted", "profiler/capacity", {"t->lost++;": ""}, "dropped")
add(
    "drops are counted for ever",
    "profiler/capacity",
    {"device->trace.lost = 0;": "if (!collector) device->trace.lost = 0;"},
    "dropped",
)
add(
    "collect makes no room",
    "profiler/capacity",
    {"device->trace.waiting = 0;": "if (!collector) device->trace.waiting = 0;"},
)
add(
    "records leak when the device closes",
    "profiler/per_device",
    {
        "close_device(dsdk_device *device) { trace_forget(device);": (
            "close_device(dsdk_device *device) {"
        )
    },
    "leak",
)
add(
    "collect waits for the stream",
    "profiler/does_not_wait",
    {
        "struct dsdk_device {": "struct dsdk_device { dsdk_stream *busy;",
        "head.session =": "stream->device->busy = stream; head.session =",
        "stream->stop = true;": "stream->stop = true; device->busy = NULL;",
        COLLECT: "if (device->busy) stream_table.wait_stream(device, device->busy, 1ull << 40,"
        "sink);" + COLLECT,
    },
    "a wait",
)

add = faults_of("clock")
add(
    "records in the device's ticks, the clock in the host's",
    "profiler/times",
    {CLOCK: "*ticks = (ticks_now() - (5ull << 61)) * 625 / 12;"},
    "different clocks",
)
add(
    "times cut to 32 bits",
    "profiler/times",
    {
        STAMP: "record.start = (uint32_t)began;",
        "record.end = ticks_now();": "record.end = (uint32_t)ticks_now();",
    },
    "different clocks",
)
add(
    "start taken when the work is queued",
    "profiler/times",
    {
        "uint64_t id, session;": "uint64_t id, session, stamp;",
        "head.session =": "head.stamp = ticks_now(); head.session =",
        "uint64_t began = ticks_now();": "uint64_t began = t->stamp;",
    },
    "queued",
)
add(
    "end taken in collect",
    "profiler/times",
    {
        "if (collector) collector->record(": (
            "e->record.end = ticks_now(); if (collector) collector->record("
        )
    },
)
add(
    "a duration in place of the end",
    "profiler/times",
    {"record.end = ticks_now();": "record.end = ticks_now() - began;"},
)
add("work takes no time", "profiler/times", {"record.end = ticks_now();": "record.end = began;"})
add(
    "the clock stands still when idle",
    "profiler/clock",
    {"CLOCK_MONOTONIC": "CLOCK_PROCESS_CPUTIME_ID"},
    "not steady",
)

add = faults_of("wiring")
add(
    "inner values share two buffers",
    "graph/diamond",
    {
        GROW: GROW + "if (n > 1 && total == sizes[n % 2]) place = places[node->outputs[0]] ="
        "spots[n % 2]; sizes[n % 2] = total; spots[n % 2] = place;",
        "int64_t *places =": "int64_t sizes[2], spots[2], *places =",
    },
    "values are mixed up",
)
add(
    "outputs taken to be the last values, in order",
    "graph/outputs",
    {"places[graph->outputs[i]]": "places[graph->value_count - graph->call->output_count + i]"},
)
add(
    "an output that is read inside is not written",
    "graph/outputs",
    {
        "(source){OUTPUT, i, 0});": (
            "(source){OUTPUT, i, 0}); for (uint32_t n = 0; n < graph->node_count; n++) {"
            "if (graph->nodes[n]->inputs[0] == graph->outputs[i]) {"
            "step->sources[3] = step->sources[0]; } }"
        )
    },
)
add(
    "a value that is read twice is given once",
    "graph/diamond",
    {
        "if (value == DSDK_NO_VALUE) continue;": (
            "if (value == DSDK_NO_VALUE || (i && value >= given && value == node->inputs[0]))"
            "continue;"
        )
    },
)
add("a view's offset ignored", "graph/views", {INNER: INNER.replace("+ (int64_t)t->offset", "")})
add(
    "a view's strides ignored",
    "graph/views",
    {
        "if (from.kind == INNER) v->data": "if (from.kind == INNER && v->rank == 2 &&"
        "v->strides[0] == 1 && n + call->output_count < code->length) {"
        "v->strides[0] = v->shape[1]; v->strides[1] = 1; } if (from.kind == INNER) v->data"
    },
)
add(
    "a graph input's offset ignored",
    "graph/layouts",
    {
        READ: READ + "v->data -= v->strides[0] < 0 || v->strides[1] < 0 ? 0 :"
        "call->inputs[from.number]->offset;"
    },
    "offset",
)
add(
    "a graph output taken as dense",
    "graph/layouts",
    {
        WRITE: WRITE + "if (from.kind == OUTPUT && v->rank == 2) {"
        "v->strides[0] = v->shape[1]; v->strides[1] = 1; }"
    },
)
add(
    "scalars of the first launch built in",
    "graph/scalars",
    {
        READ: READ + "view *kept = operand_of(&code->code[n].job, position);"
        "if (kept->is_scalar) *v = *kept; else if (v->is_scalar) *kept = *v;"
    },
    "earlier launch",
)
add(
    "a cast to float16 and back is folded away",
    "graph/conversions",
    {
        INNER: "const dsdk_node *maker = value < given ? NULL : graph->nodes[value - given];"
        'if (maker && !strcmp(maker->op, node->op) && !strcmp(node->op, "dsdk.cast")) {'
        "value = maker->inputs[0]; t = maker->call->inputs[0]; }" + INNER
    },
)
add(
    "outputs are written at once, over aliased inputs",
    "graph/aliasing",
    {
        "if (from.kind == INNER) v->data = scratch + from.where;": (
            "if (from.kind == INNER) v->data = scratch + from.where;"
            "for (uint32_t o = 0; o < call->output_count; o++) {"
            "source end = code->code[code->length - call->output_count + o].sources[0];"
            "if (from.kind == INNER && from.where == end.where) {"
            "v->data = view_of(device, call->outputs[o]).data; } }"
        )
    },
)
add(
    "the workspace is a value too small",
    "graph/chain",
    {
        "prepared->workspace_bytes = code->workspace_bytes;": (
            "prepared->workspace_bytes = code->workspace_bytes > 64 ?"
            "code->workspace_bytes - 32 : code->workspace_bytes;"
        )
    },
    "stray",
)
add(
    "a reduction's output is taken to have its input's shape",
    "graph/layers",
    {
        "if (from.kind == INNER) v->data": "if (from.kind == INNER && v->rank == 2 &&"
        "!v->strides[1]) v->strides[1] = 1; if (from.kind == INNER) v->data"
    },
)
add(
    "one op is translated wrongly",
    "graph/ops_float32",
    {
        "if (strcmp(kernel->op, op) != 0) continue;": (
            'if (strcmp(kernel->op, strcmp(op, "dsdk.round") ? op : "dsdk.relu")) continue;'
        )
    },
)
add(
    "the executable keeps its own workspace",
    "graph/concurrent",
    {
        "struct dsdk_executable {": "struct dsdk_executable { char *own;",
        SCRATCH: "if (!call->executable->own) call->executable->own ="
        "malloc(code->workspace_bytes); char *scratch = call->executable->own;",
    },
    "share state",
    "runs",
)
add(
    "a graph runs at launch",
    "graph/in_order",
    {"return enqueue(call->stream, run_batch, &all, sizeof all, sink);": "return run_batch(&all);"},
    "turn",
)

add = faults_of("constants")
add(
    "packed once for each position",
    "graph/constants",
    {PACK: "pack(device, graph->call->inputs[i], i + 1)"},
    "its id",
)
add(
    "packed once for each handle",
    "graph/constants",
    {PACK: "pack(device, graph->call->inputs[i], graph->call->inputs[i]->memory)"},
)
add(
    "packed from the start of the allocation",
    "graph/constants",
    {"t->offset - before), (size_t)total": "0), (size_t)total"},
)
add(
    "cleared when its first user goes",
    "graph/constants",
    {"if (p && --p->users == 0) {": "if (p) memset(p->first, 0, 4);if (p && --p->users == 0) {"},
    "its id",
)

add = faults_of("compilation")
add(
    "progress in percent",
    "graph/progress",
    {"(n + 1.0) / graph->node_count": "100 * (n + 1.0) / graph->node_count"},
)
add(
    "progress starts again for the second pass",
    "graph/progress",
    {
        "give_back(device, places);": "give_back(device, places);"
        "if (!status) status = compilation->progress(compilation->context, 0.5);"
    },
)
add(
    "cancellation ignored",
    "graph/cancellation",
    {PROGRESS: PROGRESS.removeprefix("status =")},
    "ignored",
)
add(
    "cancellation reported as a failure",
    "graph/cancellation",
    {'dsdk_fail(sink, status, "the compilation': 'dsdk_fail(sink, DSDK_FAILED, "the compilation'},
)
add(
    "cancellation leaks the program", "graph/cancellation", {"give_back(device, code);": ""}, "leak"
)
add("graphs never released", "graph/chain", {".release = release_graph,": ""}, "leak")
add(
    "the executable points into the graph",
    "graph/chain",
    {
        "struct dsdk_executable {": "struct dsdk_executable { const dsdk_call *call;",
        "linked->program = code;": "linked->program = code; linked->call = graph->call;",
        WRITE: WRITE + "if (from.kind == OUTPUT) {"
        "v->count = dsdk_element_count(call->executable->call->outputs[from.number]); }",
    },
    "crash",
)
add(
    "the binary holds function pointers",
    "graph/binary",
    {RESOLVE: "if (!code->code[i].job.kernel)" + RESOLVE},
    "crash",
)
add(
    "the binary holds the constants' addresses",
    "graph/binary",
    {
        "(source){INPUT, value, 0} : inner);": "(source){INPUT, value, 0} : inner);"
        "if (value < given && graph->constant_ids[value]) {"
        "const dsdk_tensor *c = graph->call->inputs[value]; step->sources[i].kind = ABSENT;"
        "operand_of(&step->job, (int)i)->data = address(device, c->memory, c->offset); }"
    },
)
add(
    "the binary is stored without its last job",
    "graph/binary",
    {STORE: "code->length--;" + STORE + "code->length++;"},
)
add(
    "negative strides without strides",
    "graph/table",
    {"NEGATIVE_STRIDES | DSDK_ACCEPTS_STRIDES |": "NEGATIVE_STRIDES |"},
)

add = faults_of("definitions")
add(
    "the custom kernel ignores its attribute",
    "specimen.swish",
    {"expf(-j->epsilon * a)": "expf(-a)"},
)
add(
    "the reference has the wrong sign",
    "custom/definitions",
    {"exp(-beta * x[i])": "exp(beta * x[i])"},
    "disagree",
)
add(
    "the decomposition forgets the attribute",
    "custom/definitions",
    {"sigmoid(multiply(x, beta))": "sigmoid(x)"},
    "disagree",
)
add(
    "a pattern sets the wrong attribute",
    "custom/patterns",
    {"swish(y, beta=1.0)": "swish(y, beta=1.001)"},
    "pattern",
)
add(
    "a pattern drops the matched scalar",
    "custom/patterns",
    {"swish(y, beta=slope)": "swish(y)"},
    "pattern",
)
add(
    "a pattern takes two operands for one",
    "custom/patterns",
    {"multiply(y, sigmoid(y))": "multiply(y, sigmoid(z))"},
    "pattern",
)
add("a signature without outputs", "custom/table", {"-> out[...]": ""})
add(
    "a kernel for an op that is not declared",
    "custom/table",
    {'{"specimen.swish", swish_kernel': '{"specimen.silu", swish_kernel'},
)

add = faults_of("int8 rounding")
add("ties away from zero", ROUNDERS, {ROUND: "steps = roundf(steps) + zero;"})
add("ties upwards", ROUNDERS, {ROUND: "steps = (float)floor(steps + 0.5) + zero;"})
add("zero point added before rounding", ROUNDERS, {ROUND: "steps = nearbyintf(steps + zero);"})
add("truncation", ROUNDERS[::2], {ROUND: "steps = truncf(steps) + zero;"})
add(
    "quantize multiplies by the reciprocal",
    "quantize",
    {"real(t->in, i) / real(&t->in[1], c)": "real(t->in, i) * (1 / real(&t->in[1], c))"},
)
add(
    "dynamic_quantize multiplies by the reciprocal",
    "dynamic_quantize",
    {"real(t->in, i) / step": "real(t->in, i) * (1 / step)"},
)
add(
    "the dynamic scale is a product with 1 / 255",
    "dynamic_quantize",
    {"(top - bottom) / 255": "(top - bottom) * (1.0f / 255)"},
)
add(
    "the quotient is taken in double",
    "quantize",
    {
        "real(t->in, i) / real(&t->in[1], c)": (
            "(float)rint(real(t->in, i) / (double)real(&t->in[1], c))"
        )
    },
)
add(
    "the zero point is scaled by itself",
    "dequantize",
    {
        "centred * real(&t->in[1], c)": (
            "whole(t->in, i) * real(&t->in[1], c) - whole(&t->in[2], c) * real(&t->in[1], c)"
        )
    },
)

add = faults_of("int8 range")
add(
    "a range cut at -127",
    ("quantize", *ROUNDERS[2:]),
    {"is_signed ? -128 : 0": "is_signed ? -127 : 0"},
)
add("a weight of -128 read as -127", MATRIX_PRODUCTS, {TERM: "w += w == -128;" + TERM})
add(
    "wrapping in place of saturation",
    ROUNDERS[::2],
    {"fmaxf(lowest, fminf(steps, highest))": "steps"},
)
add(
    "conversion to int32 comes before saturation",
    "quantize",
    {ROUND: "steps = fabsf(steps) < 0x1p31f ? nearbyintf(steps) + zero : -0x1p31f;"},
)
add("uint8 read as int8", "dequantize", {": *(uint8_t *)element": ": *(int8_t *)element"})
add(
    "the dynamic range need not hold 0",
    "dynamic_quantize",
    {
        "float bottom = 0, top = 0;": (
            "float bottom = t->in->count ? real(t->in, 0) : 0, top = bottom;"
        )
    },
)
add(
    "zeros get a scale of 0",
    "dynamic_quantize",
    {"if (step < FLT_MIN)": "if (!t->in->count || (step && step < FLT_MIN))"},
)

add = faults_of("NaN dropped")
add("NaN is quantised as the highest value", "quantize", {"isnan(ratio) ? 0 : ratio": "ratio"})
add("the dynamic range skips NaN", "dynamic_quantize", {"|| isnan(element)": ""})

add = faults_of("int8 sums")
add(
    "saturating 16-bit pairs",
    MATRIX_PRODUCTS,
    {
        "int32_t total = 0;": "int32_t total = 0, pair = 0, held = 0;",
        TERM: in_pairs("total", "u", "w", "left_zero", "right_zero", "depth"),
    },
)
add(
    "saturating 16-bit pairs",
    CONVOLUTIONS,
    {
        "int32_t sum = 0;": "int32_t sum = 0, pair = 0, held = 0;",
        TAP: in_pairs(
            "sum", "pixel", "whole(&t->in[WEIGHT], f * taps + tap)", "origin", "filter_zero", "taps"
        ),
    },
)
add("sums through float32", MATRIX_PRODUCTS, {"int32_t total = 0;": "float total = 0;"})
add("sums through float32", CONVOLUTIONS, {"int32_t sum = 0;": "float sum = 0;"})
add(
    "centred values kept in 8 bits",
    "integer_matmul",
    {TERM: "total += (u - left_zero) * (int8_t)(w - right_zero);"},
)

add = faults_of("channels")
add(
    "quantize takes the first axis of that extent",
    "quantize",
    {
        "position_on(t->in, t->channel_axis, i);": (
            "0; while (c < t->channel_axis && t->in->shape[c] != t->in[1].count) c++;"
            "c = position_on(t->in, c, i);"
        )
    },
)
add(
    "dequantize takes the last axis of that extent",
    "dequantize",
    {
        "position_on(t->result, t->channel_axis, i);": (
            "t->in->rank - 1; while (c > 0 && t->in->shape[c] != t->in[1].count) c--;"
            "c = position_on(t->in, c, i);"
        )
    },
)
add(
    "weight scales go by row",
    "quantized_linear",
    {CHANNEL: "int64_t channel = position_on(t->result, 0, i) % t->result->shape[1];"},
)
add(
    "weight scales go as if channels came last",
    "quantized_conv2d",
    {CHANNEL: "int64_t channel = i % t->result->shape[1];"},
)
add(
    "weight scales start again in each group",
    "quantized_conv2d",
    {CHANNEL: CHANNEL + "if (t->groups) channel %= t->result->shape[1] / t->groups;"},
)
add(
    "one weight scale for all",
    ROUNDERS[2:],
    {"real(&t->in[WEIGHT_SCALE], channel)": "real(&t->in[WEIGHT_SCALE], 0)"},
)
add(
    "one weight zero point for all",
    MATRIX_PRODUCTS,
    {"whole(&t->in[WEIGHT_ZERO], column)": "whole(&t->in[WEIGHT_ZERO], 0)"},
)

add = faults_of("zero points")
add("the weight's zero point ignored", MATRIX_PRODUCTS, {TERM: "total += (u - left_zero) * w;"})
add(
    "the zero points' product left out",
    MATRIX_PRODUCTS,
    {TERM: "total += u * w - u * right_zero - w * left_zero;"},
)
add("padding with 0", CONVOLUTIONS, {"+ x) : origin;": "+ x) : 0;"})
add(
    "dequantize ignores the zero point",
    "dequantize",
    {"whole(t->in, i) - whole(&t->in[2], c)": "whole(t->in, i)"},
)
add(
    "relu cuts at the integer 0",
    "quantized_linear",
    {
        "whole(&t->in[OUT_ZERO], 0));": "whole(&t->in[OUT_ZERO], 0));"
        "if (*t->activation == 'r' && whole(t->result, i) < 0) *at(t->result, i) = 0;"
    },
)
