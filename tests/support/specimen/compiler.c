/* A graph compiler. A program is a list of the kernels' jobs: one for each node, which writes to
 * the workspace, and then a copy for each output. Constants are packed once for each id. */
#include "specimen.h"

enum { ABSENT, INPUT, INNER, OUTPUT };
enum { MAX_OPERANDS = 24 };

typedef struct {
  int kind;
  uint32_t number; /* of the input or the output */
  int64_t where;   /* in the workspace */
} source;

typedef struct {
  uint32_t kernel; /* its place in the table, which is the same in every process */
  job job;
  source sources[4]; /* of x, y, z and out */
} instruction;

typedef struct {
  uint64_t bytes, workspace_bytes;
  uint32_t length;
  instruction code[];
} program;

struct packed {
  struct packed *following;
  uint64_t id;
  int users;
  char *first; /* the element, within `bytes` */
  _Alignas(16) char bytes[];
};

struct dsdk_executable {
  program *program;
  struct packed *weights[MAX_OPERANDS];
};

static pthread_mutex_t constants_lock = PTHREAD_MUTEX_INITIALIZER;
static const dsdk_kernel_table *known_kernels;

__attribute__((constructor)) static void find_kernels(void) { known_kernels = kernel_table(); }

static void *obtain(dsdk_device *device, uint64_t bytes) {
  return memset(device->host->allocate(device->host->context, bytes, 16), 0, bytes);
}

static void give_back(dsdk_device *device, void *block) {
  device->host->deallocate(device->host->context, block);
}

/* The bytes that a tensor spans, and how many of them lie before its first element. */
static int64_t span(const dsdk_tensor *t, int64_t *before) {
  int64_t size = t->dtype.bits / 8, total = size;
  *before = 0;
  if (!dsdk_element_count(t)) return 0;
  for (uint32_t axis = 0; axis < t->rank; axis++) {
    int64_t reach = (t->shape[axis] - 1) * t->strides[axis] * size;
    total += llabs(reach);
    if (reach < 0) *before -= reach;
  }
  return total;
}

static struct packed *pack(dsdk_device *device, const dsdk_tensor *t, uint64_t id) {
  pthread_mutex_lock(&constants_lock);
  struct packed *p = device->constants;
  while (p && p->id != id) p = p->following;
  if (!p) {
    int64_t before, total = span(t, &before);
    p = obtain(device, sizeof *p + (uint64_t)total);
    memcpy(p->bytes, address(device, t->memory, t->offset - before), (size_t)total);
    p->first = p->bytes + before;
    p->id = id;
    p->following = device->constants;
    device->constants = p;
  }
  p->users++;
  pthread_mutex_unlock(&constants_lock);
  return p;
}

static void unpack(dsdk_device *device, struct packed *p) {
  pthread_mutex_lock(&constants_lock);
  if (p && --p->users == 0) {
    struct packed **link = &device->constants;
    while (*link != p) link = &(*link)->following;
    *link = p->following;
    give_back(device, p);
  }
  pthread_mutex_unlock(&constants_lock);
}

static void release_graph(dsdk_device *device, dsdk_executable *executable) {
  for (int i = 0; i < MAX_OPERANDS; i++) unpack(device, executable->weights[i]);
  give_back(device, executable->program);
  give_back(device, executable);
}

/* Asks the op's kernel for its job. */
static dsdk_status translate(dsdk_device *device, const char *op, dsdk_call call, instruction *into,
                             dsdk_sink *sink) {
  const dsdk_kernel_table *table = known_kernels;
  uint32_t with_jobs = table->kernel_count - QUANTISED_KERNELS;
  for (into->kernel = 0; into->kernel < with_jobs; into->kernel++) {
    const dsdk_kernel *kernel = table->kernels[into->kernel];
    if (strcmp(kernel->op, op) != 0) continue;
    dsdk_prepared made = {.size = sizeof made};
    call.kernel_data = kernel->data;
    dsdk_status status = kernel->prepare(device, &call, &made, sink);
    if (status) return status;
    into->job = *(job *)made.executable;
    give_back(device, made.executable);
    return DSDK_OK;
  }
  return dsdk_fail(sink, DSDK_UNSUPPORTED, "the compiler does not know this op");
}

static dsdk_status claim(dsdk_device *device, const dsdk_node *node, uint64_t *group,
                         dsdk_sink *sink) {
  instruction unused;
  return translate(device, node->op, *node->call, &unused, sink);
}

static view *operand_of(job *j, int position) {
  return (view *[]){&j->x, &j->y, &j->z, &j->out}[position];
}

static void bind(dsdk_device *device, instruction *step, int position, const dsdk_tensor *t,
                 source from) {
  dsdk_tensor unplaced;
  dsdk_read_struct(&unplaced, sizeof unplaced, t);
  unplaced.flags = 0;
  *operand_of(&step->job, position) = view_of(device, &unplaced);
  step->sources[position] = from;
}

static dsdk_status link_program(dsdk_device *device, const dsdk_graph *graph, program *code,
                                dsdk_prepared *prepared) {
  dsdk_executable *linked = obtain(device, sizeof *linked);
  linked->program = code;
  for (uint32_t i = 0; i < code->length; i++) resolve(&code->code[i].job, code->code[i].kernel);
  for (uint32_t i = 0; i < graph->call->input_count; i++) {
    uint64_t id = graph->constant_ids[i];
    if (id) linked->weights[i] = pack(device, graph->call->inputs[i], id);
  }
  prepared->executable = linked;
  prepared->workspace_bytes = code->workspace_bytes;
  return DSDK_OK;
}

static dsdk_status compile(dsdk_device *device, const dsdk_graph *graph,
                           const dsdk_compilation *compilation, dsdk_prepared *prepared,
                           dsdk_sink *sink) {
  uint32_t given = graph->call->input_count, length = graph->node_count + graph->call->output_count;
  uint64_t bytes = sizeof(program) + length * sizeof(instruction);
  program *code = obtain(device, bytes);
  *code = (program){.bytes = bytes, .length = length};
  int64_t *places = obtain(device, graph->value_count * sizeof *places);
  dsdk_status status = DSDK_OK;
  for (uint32_t n = 0; n < graph->node_count && !status; n++) {
    const dsdk_node *node = graph->nodes[n];
    instruction *step = &code->code[n];
    translate(device, node->op, *node->call, step, sink);
    for (uint32_t i = 0; i < node->call->input_count; i++) {
      const dsdk_tensor *t = node->call->inputs[i];
      uint32_t value = node->inputs[i];
      if (value == DSDK_NO_VALUE) continue;
      source inner = {INNER, 0, places[value] + (int64_t)t->offset};
      bind(device, step, (int)i, t, value < given ? (source){INPUT, value, 0} : inner);
    }
    int64_t before, total = span(node->call->outputs[0], &before);
    int64_t place = places[node->outputs[0]] = (int64_t)code->workspace_bytes + before;
    code->workspace_bytes += (uint64_t)(total + 15) / 16 * 16;
    bind(device, step, 3, node->call->outputs[0], (source){INNER, 0, place});
    status = compilation->progress(compilation->context, (n + 1.0) / graph->node_count);
  }
  for (uint32_t i = 0; i < graph->call->output_count; i++) {
    instruction *step = &code->code[graph->node_count + i]; /* kernel 0 is the copy */
    bind(device, step, 0, graph->call->outputs[i], (source){INNER, 0, places[graph->outputs[i]]});
    bind(device, step, 3, graph->call->outputs[i], (source){OUTPUT, i, 0});
  }
  give_back(device, places);
  if (status) {
    give_back(device, code);
    return dsdk_fail(sink, status, "the compilation was cancelled");
  }
  compilation->store(compilation->context, code, bytes);
  return link_program(device, graph, code, prepared);
}

static dsdk_status load(dsdk_device *device, const dsdk_graph *graph, const void *binary,
                        uint64_t bytes, dsdk_prepared *prepared, dsdk_sink *sink) {
  program *loaded = memcpy(obtain(device, bytes), binary, bytes);
  return link_program(device, graph, loaded, prepared);
}

typedef struct {
  uint32_t count;
  job *jobs;
} batch;

static dsdk_status run_batch(void *arguments) {
  batch *b = arguments;
  dsdk_status status = DSDK_OK;
  for (job *j = b->jobs; j < b->jobs + b->count && !status; j++) status = j->kernel(j);
  free(b->jobs);
  return status;
}

static dsdk_status launch_graph(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink) {
  program *code = call->executable->program;
  char *scratch = address(device, call->workspace, call->workspace_offset);
  batch all = {code->length, malloc(code->length * sizeof(job))};
  for (uint32_t n = 0; n < code->length; n++) {
    all.jobs[n] = code->code[n].job;
    for (int position = 0; position < 4; position++) {
      source from = code->code[n].sources[position];
      view *v = operand_of(&all.jobs[n], position);
      if (from.kind == INNER) v->data = scratch + from.where;
      if (from.kind == OUTPUT) *v = view_of(device, call->outputs[from.number]);
      if (from.kind == INPUT) {
        struct packed *weight = call->executable->weights[from.number];
        *v = view_of(device, call->inputs[from.number]);
        if (weight) v->data = weight->first;
      }
    }
  }
  return enqueue(call->stream, run_batch, &all, sizeof all, sink);
}

const dsdk_graph_table graph_table = {
    .size = sizeof graph_table,
    .accepts = DSDK_ACCEPTS_NEGATIVE_STRIDES | DSDK_ACCEPTS_STRIDES | DSDK_ACCEPTS_OFFSETS |
               DSDK_ACCEPTS_SCALARS | DSDK_ACCEPTS_ALIASING | DSDK_ACCEPTS_BAD_INDICES,
    .max_operands = MAX_OPERANDS,
    .claim = claim,
    .compile = compile,
    .load = load,
    .launch = launch_graph,
    .release = release_graph,
};
