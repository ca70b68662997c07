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
  index_t lines, lines_per_row, spacing;
  Strides in, weight, out; /* each along its four axes */
  index_t bias_stride;
  index_t share, shares; /* of a window's taps, which a GPU splits where they are many */
  index_t reads_partials;
  index_t first_partial; /* the winners may lie before it */
} WindowPlan;

#define AT(strides, a, b, c, d) \
  ((a) * (strides).s0 + (b) * (strides).s1 + (c) * (strides).s2 + (d) * (strides).s3)

/* Up to WIDTH elements of one row of the output, `spacing` apart. */
typedef struct {
  index_t image, channel, row, column;
  index_t plane; /* counted over all images */
  int count;
  index_v lanes;
} Line;

/* 0, 1, ... and then the last again, so that no lane leaves the operands. */
INLINE index_v first_lanes(int count) {
  index_v lanes = CONVERT(INDEX, POSITIONS), last = count - 1;
  return SMALLER(lanes, last);
}

INLINE Line find_line(constant WindowPlan *plan, index_t number, index_t height, index_t length) {
  index_t rows = number / plan->lines_per_row, in_row = number - rows * plan->lines_per_row;
  Line line;
  line.plane = rows / height;
  line.row = rows - line.plane * height;
  line.image = line.plane / plan->channels;
  line.channel = line.plane - line.image * plan->channels;
  line.column = in_row / plan->spacing * WIDTH * plan->spacing + in_row % plan->spacing;
  index_t left = (length - line.column + plan->spacing - 1) / plan->spacing;
  line.count = SMALLER(left, WIDTH);
  line.lanes = first_lanes(line.count);
  return line;
}

INLINE void store_line(constant WindowPlan *plan, Line line, OPERAND(out), value_v values) {
  index_t at = AT(plan->out, line.image, line.channel, line.row, line.column);
  index_t step = line.count > 1 ? plan->spacing * plan->out.s3 : 0;
  JOIN(store_, STORED)(PASS(out), at, step, line.count, narrow(values));
}

/* For each lane, one element of the input's row at `at`: from `first` on, `step` apart. */
INLINE value_v load_row(constant WindowPlan *plan, Line line, OPERAND(in), index_t at,
                        index_t first, index_t step, index_t length) {
  index_t stride = plan->in.s3;
  if (line.count == 1) {
    return SPLAT(IS_WITHIN(first, length) ? LOAD_ONE(in, at + first * stride) : 0);
  }
  bool is_dense =
      line.count == WIDTH && step == 1 && stride == 1 && first >= 0 && first + WIDTH <= length;
  index_v columns = first + line.lanes * step;
  return load_inside(PASS(in), at + columns * stride, IS_WITHIN(columns, length), is_dense);
}

/* How many taps of each window lie on pixels. A mean has no dilation. */
INLINE value_v pixels_under(WindowAxis axis, index_v windows) {
  index_v first = windows * axis.stride - axis.before, end = first + axis.taps;
  index_v zero = 0, pixels = axis.pixels;
  return CONVERT(VALUE, SMALLER(end, pixels) - (first < zero ? zero : first));
}

INLINE value_v divisors(constant WindowPlan *plan, index_t row, index_v columns) {
  if (plan->kind == KIND_MEAN) return SPLAT(plan->down.taps * plan->across.taps);
  return pixels_under(plan->down, (index_v)row) * pixels_under(plan->across, columns);
}

/* The winners are dense, and have a margin of one vector at either end. */
INLINE index_t winner_at(constant WindowPlan *plan, Line line, index_t row, index_t column) {
  return WIDTH + (line.plane * plan->down.windows + row) * plan->across.windows + column;
}

/* What some of a window's taps come to. Where they are compared, `winners` has the tap of the first
 * maximum, or -1 while all were padding. */
typedef struct {
  value_v result;
  mask_v winners;
} Partial;

INLINE void challenge(Partial *best, value_v values, mask_v taps, mask_v present) {
  mask_v wins = (values > best->result) | (IS_NAN(values) & ~IS_NAN(best->result));
  wins = (wins | (best->winners < (mask_v)0)) & present;
  best->result = wins ? values : best->result;
  best->winners = wins ? taps : best->winners;
}

/* Takes in one share of the taps. `kind` is a constant wherever this is inlined. */
INLINE void read_taps(constant WindowPlan *plan, int kind, Line line, index_t share, Partial *made,
                      OPERAND(x), OPERAND(weight)) {
  WindowAxis down = plan->down, across = plan->across;
  bool compares = kind == KIND_MAX || kind == KIND_WINNER;
  index_t channel = kind == KIND_FILTER ? line.channel / plan->multiplier : line.channel;
  index_t begin = share * plan->share, end = begin + plan->share;
  index_t ky = share > 0 ? begin / across.taps : 0;
  for (; ky < down.taps && ky * across.taps < end; ky++) {
    index_t y = line.row * down.stride + ky * down.dilation - down.before;
    if (!IS_WITHIN(y, down.pixels)) continue;
    index_t at = AT(plan->in, line.image, channel, y, 0), passed = ky * across.taps;
    index_t last = SMALLER(across.taps, end - passed);
    value_v sum = 0; /* of one row, since a window may be a whole image */
    for (index_t kx = begin > passed ? begin - passed : 0; kx < last; kx++) {
      index_t first = line.column * across.stride + kx * across.dilation - across.before;
      value_v pixels = load_row(plan, line, PASS(x), at, first, across.stride, across.pixels);
      if (compares) {
        index_v inside = IS_WITHIN(first + line.lanes * across.stride, across.pixels);
        challenge(made, pixels, (mask_v)(passed + kx), CONVERT(MASK, inside));
      } else if (kind == KIND_FILTER) {
        sum += pixels * LOAD_ONE(weight, AT(plan->weight, line.channel, 0, ky, kx));
      } else {
        sum += pixels;
      }
    }
    if (!compares) made->result += sum;
  }
}

/* `number` counts the lines of one share after another. */
INLINE void slide_line(constant WindowPlan *plan, int kind, index_t number, OPERAND(x),
                       OPERAND(weight), OPERAND(bias), OPERAND(out), OPERAND(partials)) {
  bool compares = kind == KIND_MAX || kind == KIND_WINNER;
  bool is_split = STINT == 1 && plan->shares > 1;
  index_t share = is_split ? number / plan->lines : 0;
  Line line =
      find_line(plan, number - share * plan->lines, plan->down.windows, plan->across.windows);
  global Partial *kept = ELEMENTS(Partial, partials) + plan->first_partial;
  Partial made = {SPLAT(compares ? -INFINITY : 0), (mask_v)(-1)};
  if (is_split && plan->reads_partials) {
    for (index_t i = 0; i < plan->shares; i++) {
      Partial part = kept[i * plan->lines + number];
      if (compares) {
        challenge(&made, part.result, part.winners, part.winners >= (mask_v)0);
      } else {
        made.result += part.result;
      }
    }
  } else {
    read_taps(plan, kind, line, share, &made, PASS(x), PASS(weight));
    if (is_split) {
      kept[number] = made;
      return;
    }
  }

  value_v result = made.result;
  if (kind == KIND_MEAN) {
    result = divide(result, divisors(plan, line.row, line.column + line.lanes));
  }
  if (kind == KIND_FILTER && bias_buffer) {
    result += LOAD_ONE(bias, line.channel * plan->bias_stride);
  }
  if (kind == KIND_WINNER) {
    index_t at = winner_at(plan, line, line.row, line.column);
    JOIN(store_, BITS)(PASS(out), at, 1, line.count, AS(BITS, made.winners));
  } else {
    store_line(plan, line, PASS(out), result);
  }
}

/* A result for each window. For KIND_WINNER it is the tap of the first maximum. */
KERNEL slide(OPERAND(x), OPERAND(weight), OPERAND(bias), OPERAND(out), OPERAND(partials),
             constant WindowPlan *plan) {
#define SLIDE(kind) \
  slide_line(plan, kind, number, PASS(x), PASS(weight), PASS(bias), PASS(out), PASS(partials))
  FOR_RUNS(number, plan->lines * (plan->reads_partials ? 1 : plan->shares)) {
    switch (plan->kind) {
      case KIND_MAX: SLIDE(KIND_MAX); break;
      case KIND_WINNER: SLIDE(KIND_WINNER); break;
      case KIND_FILTER: SLIDE(KIND_FILTER); break;
      default: SLIDE(KIND_MEAN); break;
    }
  }
}

/* Pixels that are a stride apart meet the same taps, in neighbouring windows. The search for those
 * goes through the windows that span the first pixel, or through the taps where they are fewer. */
typedef struct {
  index_t first, end; /* of the turns; the first window may not exist */
  index_t distance;   /* of that pixel from the start of window 0 */
} Meetings;

INLINE Meetings find_meetings(WindowAxis axis, index_t pixel, int count) {
  Meetings found = {0, 0, pixel + axis.before};
  index_t reach = found.distance + (count - 1) * axis.stride;
  if (axis.dilation > axis.stride) {
    index_t past = found.distance - (axis.windows - 1) * axis.stride;
    if (past > 0) found.first = (past - 1) / axis.dilation + 1;
    found.end = SMALLER(reach / axis.dilation + 1, axis.taps);
  } else {
    index_t past = reach - (axis.taps - 1) * axis.dilation;
    found.first = 1 - count + (past > 0 ? (past - 1) / axis.stride + 1 : 0);
    found.end = SMALLER(found.distance / axis.stride + 1, axis.windows);
  }
  return found;
}

/* The tap that meets the first pixel in this turn, and its `window`; or -1 if none does. */
INLINE index_t tap_of(WindowAxis axis, Meetings meetings, index_t turn, index_t *window) {
  if (axis.dilation > axis.stride) {
    index_t distance = meetings.distance - turn * axis.dilation;
    *window = distance / axis.stride;
    return *window * axis.stride == distance ? turn : -1;
  }
  index_t distance = meetings.distance - turn * axis.stride;
  *window = turn;
  if (axis.dilation < 2) return distance;
  return distance % axis.dilation == 0 ? distance / axis.dilation : -1;
}

/* What the windows from `column` on give back to the pixels under one of their taps. */
INLINE value_v shares_of(constant WindowPlan *plan, Line line, index_t row, index_t column,
                         index_t ky, index_t kx, OPERAND(grad), OPERAND(other)) {
  index_t length = plan->across.windows;
  value_v sum = 0;
  for (index_t i = 0; i < plan->multiplier; i++) {
    index_t filter = line.channel * plan->multiplier + i;
    index_t at = AT(plan->in, line.image, filter, row, 0);
    value_v terms = load_row(plan, line, PASS(grad), at, column, 1, length);
    if (plan->kind == KIND_FILTER) terms *= LOAD_ONE(other, AT(plan->weight, filter, 0, ky, kx));
    sum += terms;
  }
  if (plan->kind == KIND_FILTER) return sum;
  if (plan->kind == KIND_MAX) {
    bits_v winners = JOIN(load_, BITS)(PASS(other), winner_at(plan, line, row, column), 1, WIDTH);
    return winners == (bits_v)(ky * plan->across.taps + kx) ? sum : SPLAT(0);
  }
  index_v columns = column + line.lanes;
  return divide(sum,
                where_inside(IS_WITHIN(columns, length), divisors(plan, row, columns), SPLAT(1)));
}

/* The gradient of `slide` for each pixel. `other` is the weight, or the winners. */
KERNEL spread(OPERAND(grad), OPERAND(other), OPERAND(out), constant WindowPlan *plan) {
  FOR_RUNS(number, plan->lines) {
    Line line = find_line(plan, number, plan->down.pixels, plan->across.pixels);
    if (line.count < 1) continue;
    Meetings down = find_meetings(plan->down, line.row, 1);
    Meetings across = find_meetings(plan->across, line.column, line.count);
    value_v sum = 0;
    for (index_t i = down.first; i < down.end; i++) {
      index_t row, ky = tap_of(plan->down, down, i, &row);
      for (index_t j = across.first; ky >= 0 && j < across.end; j++) {
        index_t column, kx = tap_of(plan->across, across, j, &column);
        if (kx >= 0) sum += shares_of(plan, line, row, column, ky, kx, PASS(grad), PASS(other));
      }
    }
    store_line(plan, line, PASS(out), sum);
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
  value_v sum = 0;
  if (teams->reads_partials) {
    sum = read_partials(teams, team, FOLD_SUM, PASS(partials));
  } else {
    FOR_TURNS(turn, team, teams) {
      Run run = find_terms(teams, team, turn);
      run.at += EACH(plan->origin);
      index4 last = run.at + (run.count - 1) * run.step;
      bool is_dense = run.count == WIDTH && run.step.s1 == 1 &&
                      IS_PIXEL(plan, run.at.s2, run.at.s3) && IS_PIXEL(plan, last.s2, last.s3);
      index_v lanes = first_lanes(run.count);
      index_v rows = run.at.s2 + lanes * run.step.s2, columns = run.at.s3 + lanes * run.step.s3;
      value_v pixels = load_inside(PASS(x), run.at.s1 + lanes * run.step.s1,
                                   IS_PIXEL(plan, rows, columns), is_dense);
      sum = accumulate(FOLD_SUM, sum, pixels * LOAD(grad, run, s0), run.count);
    }
  }
  if (conclude(teams, team, FOLD_SUM, &sum, PASS(partials), scratch)) {
    store_one(ELEMENTS(STORED, out) + find_run(&plan->out, team.output_number).at.s0, sum.s0);
  }
}
