/* Reductions and the running sum. In each plan the operands are x, then out. */

typedef struct {
  TeamPlan teams;
  index_t fold;
  index_t averages;
  index_t term_count;
} ReducePlan;

INLINE value_v read_terms(constant TeamPlan *plan, Team team, int fold, OPERAND(x)) {
  value_v total = identity(fold);
  FOR_TURNS(turn, team, plan) {
    Run run = find_terms(plan, team, turn);
    total = accumulate(fold, total, LOAD(x, run, s0), run.count);
  }
  return total;
}

KERNEL reduce(OPERAND(x), OPERAND(out), OPERAND(partials), constant ReducePlan *plan) {
  local value_v scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  value_v total = teams->reads_partials ? read_partials(teams, team, plan->fold, PASS(partials))
                                        : read_terms(teams, team, plan->fold, PASS(x));
  if (!conclude(teams, team, plan->fold, &total, PASS(partials), scratch)) return;
#if IS_FLOAT
  if (plan->averages) total = divide(total, SPLAT(plan->term_count));
#endif
  STORE(out, team.output, s1, total);
}

typedef struct {
  TeamPlan teams; /* with runs of one element */
  index_t seeks_largest;
} ExtremePlan;

typedef struct {
  value_t value;
  index_t position; /* -1 for none */
} Candidate;

/* Of two equal values, or two NaNs, neither beats the other. */
INLINE bool beats(Candidate a, Candidate b, bool seeks_largest) {
  bool holds = seeks_largest ? b.value >= a.value : b.value <= a.value;
  return b.position < 0 || (!holds && !IS_NAN(b.value));
}

INLINE Candidate better(Candidate a, Candidate b, bool seeks_largest) {
  if (b.position < 0) return a;
  if (beats(b, a, seeks_largest)) return b;
  return beats(a, b, seeks_largest) || a.position < b.position ? a : b;
}

/* argmax and argmin. A partial result is a position, whose value the second launch reads again. */
KERNEL find_extreme(OPERAND(x), OPERAND(out), OPERAND(partials), constant ExtremePlan *plan) {
  local Candidate scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  Candidate best = {0, -1};
  FOR_TURNS(turn, team, teams) {
    Candidate next = {0, turn};
    if (teams->reads_partials) {
      next.position = ELEMENTS(long, partials)[partial_number(teams, team, turn)];
    }
    next.value = LOAD_ONE(x, team.output.at.s0 + next.position * teams->terms.strides[0].s0);
    if (beats(next, best, plan->seeks_largest)) best = next;
  }

#if GROUP > 1
  int id = get_local_id(0), reach = teams->members;
  do {
    if (team.member < reach) scratch[id] = best;
    barrier(CLK_LOCAL_MEM_FENCE);
    reach /= 2;
    if (team.member < reach) {
      best = better(best, scratch[id + reach * team.spacing], plan->seeks_largest);
    }
  } while (reach > 0);
#endif
  if (!team.busy || team.member > 0) return;
  if (teams->shares > 1) {
    ELEMENTS(long, partials)[partial_number(teams, team, team.share_number)] = best.position;
  } else {
    ELEMENTS(long, out)[team.output.at.s1] = best.position;
  }
}

typedef struct {
  TeamPlan teams; /* with runs of one element */
  index_t totals_only;
} ScanPlan;

/* Unsigned, since signed overflow is undefined. */
#if IS_FLOAT
typedef value_t sum_t;
#else
typedef BITS sum_t;
#endif

/* With several shares, a first launch finds the total of each, from which the second starts. */
KERNEL cumsum(OPERAND(x), OPERAND(out), OPERAND(partials), constant ScanPlan *plan) {
  local sum_t scratch[GROUP];
  constant TeamPlan *teams = &plan->teams;
  Team team = join_team(teams);
  int id = get_local_id(0), members = GROUP == 1 ? 1 : teams->members;
  sum_t carried = 0;
  if (team.busy && !plan->totals_only) {
    for (index_t earlier = 0; earlier < team.share_number; earlier++) {
      carried += ELEMENTS(sum_t, partials)[partial_number(teams, team, earlier)];
    }
  }

  index4 step = EACH(teams->terms.strides[0]);
  index_t done = 0;
  do {
    index_t turn = team.begin + done + team.member;
    bool present = turn < team.end;
    sum_t sum = present ? LOAD_ONE(x, team.output.at.s0 + turn * step.s0) : 0;
    sum_t total = sum;
#if GROUP > 1
    /* Each round doubles the stretch of terms that a member has summed. */
    int reach = 1;
    do {
      scratch[id] = sum;
      barrier(CLK_LOCAL_MEM_FENCE);
      if (team.member >= reach) sum += scratch[id - reach * team.spacing];
      total = scratch[id + (members - 1 - team.member) * team.spacing];
      barrier(CLK_LOCAL_MEM_FENCE);
      reach *= 2;
    } while (reach <= members);
#endif
    if (present && !plan->totals_only) {
      store_one(ELEMENTS(STORED, out) + team.output.at.s1 + turn * step.s1, carried + sum);
    }
    carried += total;
    done += members;
  } while (done < teams->share);
  if (plan->totals_only && team.busy && team.member == 0) {
    ELEMENTS(sum_t, partials)[partial_number(teams, team, team.share_number)] = carried;
  }
}
