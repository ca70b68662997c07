#include "kernels/integer/panels.h"

#include "runtime/packed.h"

#define PIECE_STEPS 32 /* that are gathered at once */
#define WIDEST_PANEL 32

/* A narrow step takes little more than half the time of a wide one, but large weights need
 * several. This is the most for each wide step. */
#define MOST_NARROW_STEPS 1.5

/* Copies `count` terms of one panel, from `first` on, into dense rows. */
static void gather(const simd_path *simd, const weight_layout *layout, char *b, int64_t columns,
                   int64_t first, int64_t count, uint8_t *rows) {
  int64_t width = integer_panel_columns(simd), padded = round_up(count, INTEGER_STEP);
  if (columns < width || count < padded) memset(rows, layout->flip, (size_t)(padded * width));
  for (int64_t done = 0, run; done < count; done += run) {
    int64_t tap = (first + done) / layout->channels.extent;
    int64_t channel = (first + done) % layout->channels.extent;
    run = min64(count - done, layout->channels.extent - channel);
    tile from = {b + tap / layout->across.extent * layout->down.stride +
                     tap % layout->across.extent * layout->across.stride,
                 layout->channels.stride, layout->columns.stride};
    from = tile_from(from, channel, 0);
    simd->copy(&(tile){(char *)rows + done * width, width, 1}, &from, run, columns, 1);
  }
}

/* Returns the panel's steps. If `to` has no data, they are only counted. */
static int64_t pack_panel(const simd_path *simd, const weight_layout *layout, char *b,
                          int64_t columns, const integer_panels *to, int64_t panel) {
  int64_t width = integer_panel_columns(simd), terms = term_count(layout), made = 0;
  _Alignas(CACHE_LINE) uint8_t rows[PIECE_STEPS * INTEGER_STEP * WIDEST_PANEL];
  uint32_t sums[WIDEST_PANEL] = {0};
  integer_packing piece = {.b = rows, .flip = layout->flip, .column_sums = sums};
  for (; piece.first_term < terms; piece.first_term += PIECE_STEPS * INTEGER_STEP) {
    int64_t count = min64(PIECE_STEPS * INTEGER_STEP, terms - piece.first_term);
    gather(simd, layout, b, min64(columns, width), piece.first_term, count, rows);
    piece.steps = divide_up(count, INTEGER_STEP);
    if (to->data) piece.panel = to->data + (first_step(to, panel) + made) * to->step_bytes;
    if (to->terms) piece.terms = to->terms + first_step(to, panel) + made;
    made += to->form->pack(&piece);
  }
  if (to->data) memcpy(to->column_sums + panel * width, sums, (size_t)width * sizeof *sums);
  return made;
}

static integer_panels panels_in_form(const simd_path *simd, const weight_layout *layout,
                                     const integer_form *form) {
  return (integer_panels){.form = form,
                          .step_bytes = INTEGER_STEP * integer_panel_columns(simd) * form->size,
                          .steps = step_count(layout)};
}

/* Returns the bytes of `count` panels, and puts them in `buffer` unless that is NULL. */
static int64_t place(integer_panels *self, const simd_path *simd, int64_t count, char *buffer) {
  int64_t steps = first_step(self, count), used = 0;
  int64_t data_at = reserve(&used, steps * self->step_bytes);
  int64_t sums_at = reserve(&used, count * simd->panel_bytes);
  int64_t terms_at = reserve(&used, self->first_steps ? steps * (int64_t)sizeof(int32_t) : 0);
  if (!buffer) return used;
  self->data = buffer + data_at;
  self->column_sums = (uint32_t *)(buffer + sums_at);
  self->terms = self->first_steps ? (int32_t *)(buffer + terms_at) : NULL;
  return used;
}

int64_t block_panels_bytes(const simd_path *simd, const weight_layout *layout) {
  integer_panels panels = panels_in_form(simd, layout, simd->integers->plain);
  int64_t columns = min64(layout->columns.extent, INTEGER_BLOCK_COLUMNS);
  return place(&panels, simd, divide_up(columns, integer_panel_columns(simd)), NULL);
}

integer_panels block_panels(const simd_path *simd, const weight_layout *layout, char *first,
                            int64_t columns, char *buffer) {
  integer_panels panels = panels_in_form(simd, layout, simd->integers->plain);
  int64_t width = integer_panel_columns(simd);
  place(&panels, simd, divide_up(columns, width), buffer);
  for (int64_t column = 0; column < columns; column += width) {
    pack_panel(simd, layout, first + column * layout->columns.stride, columns - column, &panels,
               column / width);
  }
  return panels;
}

/* ---- Constants ----------------------------------------------------------------------------- */

typedef struct {
  const dsdk_device *device;
  const weight_layout *layout;
  char *weight;
  int64_t count, group_panels;
  integer_panels panels;
  int64_t *steps; /* NULL, or where each panel's number of steps goes */
} packing_job;

static void pack_panels(void *context, int64_t begin, int64_t end, int slot) {
  const packing_job *job = context;
  const weight_layout *layout = job->layout;
  const simd_path *simd = job->device->simd;
  for (int64_t panel = begin; panel < end; panel++) {
    int64_t column = panel % job->group_panels * integer_panel_columns(simd);
    char *b = job->weight + panel / job->group_panels * layout->groups.stride +
              column * layout->columns.stride;
    int64_t made =
        pack_panel(simd, layout, b, layout->columns.extent - column, &job->panels, panel);
    if (job->steps) job->steps[panel] = made;
  }
}

static void run_packing(packing_job *job) {
  work_split work = split_work(job->count, term_count(job->layout) * WIDEST_PANEL);
  pool_run(job->device->pool, work, pack_panels, job);
}

/* Makes the `first_steps` of the narrow form. */
static void survey(const void *context, char *packed) {
  packing_job job = *(const packing_job *)context;
  int64_t *first_steps = (int64_t *)packed;
  first_steps[0] = 0;
  job.steps = first_steps + 1;
  run_packing(&job);
  for (int64_t panel = 0; panel < job.count; panel++) first_steps[panel + 1] += first_steps[panel];
}

static void pack_constant(const void *context, char *packed) {
  packing_job job = *(const packing_job *)context;
  place(&job.panels, job.device->simd, job.count, packed);
  run_packing(&job);
}

static const char *find(dsdk_device *device, const operands *at, pack_function *pack,
                        const packing_job *job, int64_t bytes) {
  const weight_layout *w = job->layout;
  packed_key key = {.pack = pack,
                    .first = job->weight,
                    .widen = (void (*)(void))job->panels.form->pack,
                    .element_bytes = 1,
                    .flip = w->flip,
                    .extents = {w->groups.extent, w->down.extent, w->across.extent,
                                w->channels.extent, w->columns.extent},
                    .strides = {w->groups.stride, w->down.stride, w->across.stride,
                                w->channels.stride, w->columns.stride}};
  return packed_find(device, at->memory[WEIGHT], &key, (uint64_t)bytes, job, &at->ticket);
}

/* False if the plain form is faster, or the only one. */
static bool choose_narrow(dsdk_device *device, const operands *at, packing_job *job) {
  const integer_form *narrow = device->simd->integers->narrow;
  if (!narrow || term_count(job->layout) > INT32_MAX) return false;
  job->panels = panels_in_form(device->simd, job->layout, narrow);
  int64_t bytes = (job->count + 1) * (int64_t)sizeof(int64_t);
  const int64_t *first_steps = (const int64_t *)find(device, at, survey, job, bytes);
  job->panels.first_steps = first_steps;
  return first_steps && (double)first_steps[job->count] <=
                            MOST_NARROW_STEPS * (double)(job->count * job->panels.steps);
}

integer_panels constant_panels(dsdk_device *device, const operands *at,
                               const weight_layout *layout) {
  const simd_path *simd = device->simd;
  int64_t group_panels = divide_up(layout->columns.extent, integer_panel_columns(simd));
  packing_job job = {.device = device,
                     .layout = layout,
                     .weight = at->data[WEIGHT],
                     .count = layout->groups.extent * group_panels,
                     .group_panels = group_panels};
  if (!choose_narrow(device, at, &job)) {
    job.panels = panels_in_form(simd, layout, simd->integers->plain);
  }
  int64_t bytes = place(&job.panels, simd, job.count, NULL);
  char *packed = (char *)find(device, at, pack_constant, &job, bytes);
  if (!packed) return (integer_panels){0};
  place(&job.panels, simd, job.count, packed);
  return job.panels;
}
