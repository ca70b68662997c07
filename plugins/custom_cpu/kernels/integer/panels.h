/* The weight of an 8-bit product as the inner loops read it: panels of a few columns, in one of the
 * forms of simd/path.h. */
#pragma once

#include "kernels/integer/operands.h"
#include "kernels/panels.h"

/* A matrix for each group. Its rows are the terms: every channel of one tap, and then the next. */
typedef struct {
  factor_axis groups, down, across, channels, columns;
  uint8_t flip;
} weight_layout;

static inline int64_t term_count(const weight_layout *w) {
  return w->down.extent * w->across.extent * w->channels.extent;
}

static inline int64_t step_count(const weight_layout *w) {
  return divide_up(term_count(w), INTEGER_STEP);
}

static inline int64_t integer_panel_columns(const simd_path *simd) { return simd->panel_bytes / 4; }

/* Consecutive panels. */
typedef struct {
  const integer_form *form;
  char *data;
  uint32_t *column_sums;
  int64_t step_bytes;
  int64_t steps;              /* of each panel, in the plain form */
  const int64_t *first_steps; /* of each panel and of their end, in the narrow form; else NULL */
  int32_t *terms;             /* for each step, in the narrow form */
} integer_panels;

static inline int64_t first_step(const integer_panels *self, int64_t panel) {
  return self->first_steps ? self->first_steps[panel] : panel * self->steps;
}

/* Packs one block of columns, from `first` on, in the plain form. */
int64_t block_panels_bytes(const simd_path *simd, const weight_layout *layout);
integer_panels block_panels(const simd_path *simd, const weight_layout *layout, char *first,
                            int64_t columns, char *buffer);

/* The panels of the launch's whole weight, group after group, in the faster form for its values.
 * Their `form` is NULL if there is no room to keep them; see packed_find. */
integer_panels constant_panels(dsdk_device *device, const operands *at,
                               const weight_layout *layout);
