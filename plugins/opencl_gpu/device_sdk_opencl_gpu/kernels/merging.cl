/* A stable merge of two sorted lists, which many work-items share: each makes a stretch of it. */

/* An entry has a key, and the number of what it stands for. */
#ifdef LONG_KEYS
#define ENTRY long
#else
#define ENTRY INDEX
#endif
typedef JOIN(ENTRY, 2) entry_t;

/* What remains of both lists. */
typedef struct {
  global const entry_t *left, *right;
  index_t lefts, rights;
} Merge;

/* Skips the first `done` entries of the result. It bisects for how many came from the left. */
INLINE Merge start_merge(global const entry_t *left, index_t lefts, global const entry_t *right,
                         index_t rights, index_t done) {
  index_t low = done > rights ? done - rights : 0, high = SMALLER(done, lefts);
  while (low < high) {
    index_t middle = low + (high - low) / 2;
    if (left[middle].x <= right[done - middle - 1].x) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  Merge merge = {left + low, right + done - low, lefts - low, rights - (done - low)};
  return merge;
}

INLINE entry_t next_entry(Merge *merge) {
  int takes_left = merge->rights == 0 || (merge->lefts > 0 && merge->left->x <= merge->right->x);
  entry_t entry = *(takes_left ? merge->left : merge->right);
  merge->left += takes_left;
  merge->lefts -= takes_left;
  merge->right += 1 - takes_left;
  merge->rights -= 1 - takes_left;
  return entry;
}
