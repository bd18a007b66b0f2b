/* Runs a table. Each row has its length, how many rows from it on may run side by side, the
   address of its kernel, and that kernel's arguments. A length of 0 ends the table. */

typedef int (*kernel)(const i64 *, char *const *);

/* GOMP_parallel of the OpenMP library that torch has loaded, so that we share its threads. */
static void (*run_in_team)(void (*)(void *), void *, unsigned, unsigned);
void use_team(void *function) { run_in_team = function; }

struct work { const i64 *rows; char *const *bases; int taken, flags; };

static void take_rows(void *data) {
  struct work *work = data;
  for (int n; (n = __atomic_fetch_add(&work->taken, 1, __ATOMIC_RELAXED)) < work->rows[1];) {
    const i64 *row = work->rows;
    while (n--) row += row[0];
    __atomic_fetch_or(&work->flags, ((kernel)row[2])(row + 3, work->bases), __ATOMIC_RELAXED);
  }
}

int run(const i64 *row, char *const *bases) {
  int flags = 0;
  while (row[0]) {
    if (row[1] > 1 && run_in_team) {
      struct work work = {row, bases, 0, 0};
      run_in_team(take_rows, &work, 0, 0);
      flags |= work.flags;
      for (i64 n = row[1]; n--;) row += row[0];
    } else {
      flags |= ((kernel)row[2])(row + 3, bases);
      row += row[0];
    }
  }
  return flags;
}

/* After each run, `moves` (pairs of a base's number and bytes, ending in a negative number)
   bring the next run's noise, feeds and output into place. */
struct loop { i64 count; const i64 *operations, *effects; char **bases; i64 moves[]; };

/* How many of the loop's runs passed. */
i64 repeat(const struct loop *loop) {
  for (i64 done = 0; done < loop->count; done++) {
    if (run(loop->operations, loop->bases)) return done;
    run(loop->effects, loop->bases);
    for (const i64 *move = loop->moves; move[0] >= 0; move += 2) loop->bases[move[0]] += move[1];
  }
  return loop->count;
}
