/* Work-items that combine terms together: the core of every reduction. See teams.py.
 *
 * A work-group is cut into teams of `members` items. A team has one run of outputs and one share
 * of the terms, which its members take in turn. Where an output's terms lie side by side in
 * memory, a vector holds terms and a team's members are neighbours. Otherwise the teams work
 * `across`: a vector holds outputs, and neighbours are in different teams. Either way, neighbouring
 * items read neighbouring memory.
 *
 * Few outputs would leave the device idle, so their terms are split into several shares. The
 * teams then write partial results, and a second launch takes those as its terms. */

typedef struct {
  Space outputs;
  Space terms;
  index_t across;
  index_t members;
  index_t turns; /* runs of terms for each output, or partial results */
  index_t share; /* turns for each team */
  index_t shares;
  index_t reads_partials;
} TeamPlan;

typedef struct {
  int member;
  int spacing; /* of the members' local ids */
  bool busy;   /* an idle team has no turns, but must still reach every barrier */
  index_t output_number;
  index_t share_number;
  index_t begin;
  index_t end;
  Run output;
} Team;

INLINE Team join_team(constant TeamPlan *plan) {
  int id = get_local_id(0), members = GROUP == 1 ? 1 : plan->members, teams = GROUP / members;
  Team team;
  team.member = plan->across ? id / teams : id % members;
  team.spacing = plan->across ? teams : 1;
  index_t number = get_group_id(0) * teams + (plan->across ? id % teams : id / members);
  team.share_number = number / plan->outputs.runs;
  team.output_number = number - team.share_number * plan->outputs.runs;
  team.busy = team.share_number < plan->shares;
  team.begin = team.busy ? team.share_number * plan->share : 0;
  team.end = team.busy ? SMALLER(team.begin + plan->share, plan->turns) : 0;
  team.output = find_run(&plan->outputs, team.output_number);
  return team;
}

#define FOR_TURNS(turn, team, plan) \
  for (index_t turn = team.begin + team.member; turn < team.end; turn += (plan)->members)

/* Where the team's partial result for a share is kept. */
INLINE index_t partial_number(constant TeamPlan *plan, Team team, index_t share_number) {
  return share_number * plan->outputs.runs + team.output_number;
}

INLINE Run find_terms(constant TeamPlan *plan, Team team, index_t turn) {
  Run run = find_run(&plan->terms, turn);
  run.at += team.output.at;
  if (plan->across) {
    run.step = team.output.step;
    run.count = team.output.count;
  }
  return run;
}

INLINE value_v identity(int fold) {
  return SPLAT(fold == FOLD_MAX ? LOWEST : fold == FOLD_MIN ? HIGHEST : fold == FOLD_PROD);
}

INLINE value_v combine(int fold, value_v a, value_v b) {
  switch (fold) {
    case FOLD_PROD: return WRAPPING(a, *, b);
    case FOLD_MAX: return maximum(a, b);
    case FOLD_MIN: return minimum(a, b);
  }
  return WRAPPING(a, +, b);
}

INLINE value_v accumulate(int fold, value_v total, value_v terms, int count) {
  return combine(fold, total, padded(terms, count, identity(fold)));
}

/* Combines the members' vectors in a tree, and gives the result to each. `scratch` has GROUP. */
INLINE value_v fold_members(constant TeamPlan *plan, Team team, int fold, value_v mine,
                            local value_v *scratch) {
#if GROUP > 1
  int id = get_local_id(0), reach = plan->members;
  do {
    if (team.member < reach) scratch[id] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    reach /= 2;
    if (team.member < reach) mine = combine(fold, mine, scratch[id + reach * team.spacing]);
  } while (reach > 0);
  mine = scratch[id - team.member * team.spacing];
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  return mine;
}

/* Where a vector holds terms of one output, combines those too, into each of its elements. */
INLINE value_v fold_vector(constant TeamPlan *plan, int fold, value_v x) {
  if (plan->across) return x;
#pragma unroll
  for (int left = WIDTH; left > 1; left /= 2) {
    x = combine(fold, (value_v)(x.even, x.even), (value_v)(x.odd, x.odd));
  }
  return x;
}

/* The second launch's part of a reduction. */
INLINE value_v read_partials(constant TeamPlan *plan, Team team, int fold, OPERAND(partials)) {
  value_v total = identity(fold);
  FOR_TURNS(turn, team, plan) {
    total = combine(fold, total, ELEMENTS(value_v, partials)[partial_number(plan, team, turn)]);
  }
  return total;
}

/* Ends a reduction. True for the one member whose `total` is then the outputs' final value. */
INLINE bool conclude(constant TeamPlan *plan, Team team, int fold, value_v *total,
                     OPERAND(partials), local value_v *scratch) {
  *total = fold_members(plan, team, fold, *total, scratch);
  if (!team.busy || team.member > 0) return false;
  if (plan->shares > 1) {
    ELEMENTS(value_v, partials)[partial_number(plan, team, team.share_number)] = *total;
    return false;
  }
  *total = fold_vector(plan, fold, *total);
  return true;
}
