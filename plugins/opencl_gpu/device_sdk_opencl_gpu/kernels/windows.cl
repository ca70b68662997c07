/* Windows that stay within one plane: pooling and depthwise convolution. Each element of an output
 * is gathered by one work-item, so the gradients need no atomics. See windows.py. */

/* Tap t of window w lies on pixel w * stride + t * dilation - before, or else on padding. */
typedef struct {
  index_t pixels, windows, taps;
  index_t stride, dilation, before;
} WindowAxis;

typedef struct {
  WindowAxis down, across;
  index_t kind;
  index_t channels, multiplier; /* of the output, and the filters for each plane */
  index_t runs, width;          /* each row of the output is cut into runs of `width` */
  Strides in, weight, out;      /* each along its four axes */
  index_t bias_stride;
} WindowPlan;

#define AT(strides, a, b, c, d) \
  ((a) * (strides).s0 + (b) * (strides).s1 + (c) * (strides).s2 + (d) * (strides).s3)

/* Division is slow, and most divisors here are 1. */
INLINE index_t quotient(index_t a, index_t b) { return b == 1 ? a : a / b; }

typedef struct {
  index_t first, end;
  index_t origin;
} Range;

/* The taps of a window that lie on pixels. `origin` is the pixel of tap 0. */
INLINE Range taps_of(WindowAxis axis, index_t window) {
  Range taps = {0, axis.taps, window * axis.stride - axis.before};
  if (taps.origin < 0) taps.first = quotient(-taps.origin - 1, axis.dilation) + 1;
  index_t room = axis.pixels - 1 - taps.origin;
  if (room < (axis.taps - 1) * axis.dilation) {
    taps.end = room < 0 ? 0 : quotient(room, axis.dilation) + 1;
  }
  return taps;
}

/* The windows whose span holds a pixel. `origin` is its distance from the start of window 0. */
INLINE Range windows_over(WindowAxis axis, index_t pixel) {
  Range windows = {0, 0, pixel + axis.before};
  index_t past_first = windows.origin - (axis.taps - 1) * axis.dilation;
  if (past_first > 0) windows.first = quotient(past_first - 1, axis.stride) + 1;
  windows.end = quotient(windows.origin, axis.stride) + 1;
  windows.end = SMALLER(windows.end, axis.windows);
  return windows;
}

/* The tap with which one of those windows meets the pixel, or -1 if it lies between two. */
INLINE index_t tap_on(WindowAxis axis, Range windows, index_t window) {
  index_t distance = windows.origin - window * axis.stride, tap = quotient(distance, axis.dilation);
  return tap * axis.dilation == distance ? tap : -1;
}

#define FOR_RANGE(i, range) for (index_t i = range.first; i < range.end; i++)

INLINE value_t divisor(constant WindowPlan *plan, index_t row, index_t column) {
  if (plan->kind == KIND_MEAN) return plan->down.taps * plan->across.taps;
  Range down = taps_of(plan->down, row), across = taps_of(plan->across, column);
  return (down.end - down.first) * (across.end - across.first);
}

typedef struct {
  index_t image, channel, row;
  index_t plane; /* counted over all images */
  Range columns;
} Line;

INLINE Line find_line(constant WindowPlan *plan, index_t number, index_t height, index_t length) {
  index_t per_row = (length + plan->width - 1) / plan->width, rows = quotient(number, per_row);
  Line line;
  line.plane = rows / height;
  line.row = rows - line.plane * height;
  line.image = line.plane / plan->channels;
  line.channel = line.plane - line.image * plan->channels;
  line.columns.first = (number - rows * per_row) * plan->width;
  line.columns.end = SMALLER(line.columns.first + plan->width, length);
  return line;
}

INLINE index_t window_number(constant WindowPlan *plan, Line line, index_t row, index_t column) {
  return (line.plane * plan->down.windows + row) * plan->across.windows + column;
}

/* `kind` is a constant wherever this is inlined. */
INLINE void slide_line(constant WindowPlan *plan, int kind, Line line, OPERAND(x), OPERAND(weight),
                       OPERAND(bias), OPERAND(out)) {
  bool compares = kind == KIND_MAX || kind == KIND_WINNER;
  index_t plane = AT(plan->in, line.image, quotient(line.channel, plan->multiplier), 0, 0);
  Range down = taps_of(plan->down, line.row);
  FOR_RANGE(column, line.columns) {
    Range across = taps_of(plan->across, column);
    value_t result = compares ? -INFINITY : 0;
    index_t winner = down.first * plan->across.taps + across.first;
    FOR_RANGE(ky, down) {
      value_t sum = 0; /* of one row, since a window may be a whole image */
      FOR_RANGE(kx, across) {
        index_t at = AT(plan->in, 0, 0, down.origin + ky * plan->down.dilation,
                        across.origin + kx * plan->across.dilation);
        value_t pixel = LOAD_ONE(x, plane + at);
        bool wins = compares & !(pixel <= result) & !IS_NAN(result);
        result = wins ? pixel : result;
        winner = wins ? ky * plan->across.taps + kx : winner;
        if (kind == KIND_FILTER)
          pixel *= LOAD_ONE(weight, AT(plan->weight, line.channel, 0, ky, kx));
        sum += pixel;
      }
      if (!compares) result += sum;
    }
    if (kind == KIND_MEAN) result /= divisor(plan, line.row, column);
    if (kind == KIND_FILTER && bias_buffer)
      result += LOAD_ONE(bias, line.channel * plan->bias_stride);
    if (kind == KIND_WINNER) {
      ELEMENTS(index_t, out)[window_number(plan, line, line.row, column)] = winner;
    } else {
      index_t at = AT(plan->out, line.image, line.channel, line.row, column);
      store_one(ELEMENTS(STORED, out) + at, result);
    }
  }
}

/* A result for each window. KIND_WINNER gives the tap of its first maximum, as dense index_t. */
KERNEL slide(OPERAND(x), OPERAND(weight), OPERAND(bias), OPERAND(out), constant WindowPlan *plan) {
#define SLIDE(kind) slide_line(plan, kind, line, PASS(x), PASS(weight), PASS(bias), PASS(out))
  FOR_RUNS(number, plan->runs) {
    Line line = find_line(plan, number, plan->down.windows, plan->across.windows);
    switch (plan->kind) {
      case KIND_MAX: SLIDE(KIND_MAX); break;
      case KIND_WINNER: SLIDE(KIND_WINNER); break;
      case KIND_FILTER: SLIDE(KIND_FILTER); break;
      default: SLIDE(KIND_MEAN); break;
    }
  }
}

/* What one window gives back to the pixel under one of its taps. */
INLINE value_t share_of(constant WindowPlan *plan, Line line, index_t row, index_t column,
                        index_t ky, index_t kx, OPERAND(grad), OPERAND(other)) {
  index_t at = AT(plan->in, line.image, 0, row, column);
  if (plan->kind == KIND_FILTER) {
    value_t sum = 0;
    for (index_t i = 0; i < plan->multiplier; i++) {
      index_t filter = line.channel * plan->multiplier + i;
      sum += LOAD_ONE(grad, at + filter * plan->in.s1) *
             LOAD_ONE(other, AT(plan->weight, filter, 0, ky, kx));
    }
    return sum;
  }
  value_t whole = LOAD_ONE(grad, at + line.channel * plan->in.s1);
  if (plan->kind != KIND_MAX) return whole / divisor(plan, row, column);
  index_t winner = ELEMENTS(index_t, other)[window_number(plan, line, row, column)];
  return winner == ky * plan->across.taps + kx ? whole : 0;
}

/* The gradient of `slide` for each pixel. `other` is the weight, or the winners. */
KERNEL spread(OPERAND(grad), OPERAND(other), OPERAND(out), constant WindowPlan *plan) {
  FOR_RUNS(number, plan->runs) {
    Line line = find_line(plan, number, plan->down.pixels, plan->across.pixels);
    Range down = windows_over(plan->down, line.row);
    FOR_RANGE(x, line.columns) {
      Range across = windows_over(plan->across, x);
      value_t sum = 0;
      FOR_RANGE(row, down) {
        index_t ky = tap_on(plan->down, down, row);
        if (ky < 0) continue;
        FOR_RANGE(column, across) {
          index_t kx = tap_on(plan->across, across, column);
          if (kx >= 0) sum += share_of(plan, line, row, column, ky, kx, PASS(grad), PASS(other));
        }
      }
      store_one(ELEMENTS(STORED, out) + AT(plan->out, line.image, line.channel, line.row, x), sum);
    }
  }
}

/* The teams' slots are an offset in grad, one in x, and a row and a column of pixels. */
typedef struct {
  TeamPlan teams;
  Space out; /* the teams' outputs again, with their offsets in the first slot */
  Strides origin;
  index_t height, width;
} FilterGradPlan;

/* The gradient of a depthwise weight: a reduction over all windows for each tap. */
KERNEL filter_grad(OPERAND(x), OPERAND(grad), OPERAND(out), OPERAND(partials),
                   constant FilterGradPlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  value_v total = 0;
  if (teams->reads_partials) {
    total = read_partials(teams, team, FOLD_SUM, PASS(partials));
  } else {
    FOR_TURNS(turn, team, teams) {
      Run run = find_terms(teams, team, turn);
      index4 at = run.at + EACH(plan->origin);
      value_t sum = 0;
      for (int i = 0; i < run.count; i++, at += run.step) {
        if (at.s2 < 0 || at.s2 >= plan->height || at.s3 < 0 || at.s3 >= plan->width) continue;
        sum += LOAD_ONE(grad, at.s0) * LOAD_ONE(x, at.s1);
      }
      total.s0 += sum;
    }
  }
  if (conclude(teams, team, FOLD_SUM, &total, PASS(partials), scratch)) {
    store_one(ELEMENTS(STORED, out) + find_run(&plan->out, team.output_number).at.s0, total.s0);
  }
}
