/* Runs launches on torch's threads, which are woken once for a whole chain of them. */

/* From torch's OpenMP runtime. Without `parallel` there is one thread. */
struct openmp {
  void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
  int (*thread)(void), (*threads)(void);
};

/* A buffer's address, or the number that stands in its place. */
typedef union { i64 int64; double float64; void *address; } argument;

/* What the caller fixes once for each set of sizes. `run` runs the programs from `first` up to `end`.
 * Each of the `programs` here stands for so many that one thread must run `in_turn`. */
struct call {
  const struct openmp *openmp;
  void (*run)(const i64 *sizes, char *scratch, const argument *arguments, i64 first, i64 end);
  i64 scratch_bytes, threads, in_turn, programs, sizes[];
};

/* For each launch, `wiring` has the number of its call, the count of its arguments, and for each of those
 * the position of a value and that of an offset to add to it. A call of its own has none, and takes the values. */
struct chain {
  const struct call *const *calls;
  const i64 *wiring, *offsets, *works;
  i64 length, threads, scratch_bytes;
};

#define OWN_LINE __attribute__((aligned(64)))
#define SPINS 4096           /* after which a thread that waits gives way to others */
#define NEIGHBOURS 3         /* whose programs a thread takes when it has none left */
#define MOST_WORK (1L << 33) /* additions after which the host gets a turn, and so notices Ctrl-C */

struct job {
  const struct chain *chain;
  const argument *values;
  char *scratch;
  /* How many of each thread's programs are taken. Launches use the two counts in turn. */
  struct share { i64 taken[2] OWN_LINE; } *shares;
  i64 first, end, parallel;
  i64 arrived OWN_LINE;
};

int sched_yield(void);

INLINE void wait_for_all(struct job *job, i64 arrivals) {
  __atomic_add_fetch(&job->arrived, 1, __ATOMIC_RELEASE);
  for (i64 spins = 0; __atomic_load_n(&job->arrived, __ATOMIC_ACQUIRE) < arrivals; spins++) {
    if (spins > SPINS) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
}

/* Each thread begins with a stretch of its own, so that it finds in its cache what it stored in the launch
 * before, and what it fetched for its next program. It then helps others, who may have been held up. */
INLINE void run_shares(const struct call *call, char *scratch, const argument *arguments, struct share *shares,
                       i64 turn, i64 self, i64 team) {
  const i64 each = call->programs / team, more = call->programs % team, count = each / 16 + 1;
  for (i64 n = 0; n < least(team, 1 + NEIGHBOURS); n++) {
    const i64 owner = (self + n) % team, begin = owner * each + least(owner, more), own = each + (owner < more);
    for (i64 at; (at = __atomic_fetch_add(&shares[owner].taken[turn], count, __ATOMIC_RELAXED)) < own;)
      call->run(call->sizes, scratch, arguments, (begin + at) * call->in_turn, (begin + least(at + count, own)) * call->in_turn);
  }
}

SHARED void run_job(void *given) {
  struct job *job = given;
  const struct chain *chain = job->chain;
  const struct openmp *openmp = chain->calls[0]->openmp;
  const i64 self = job->parallel ? openmp->thread() : 0, team = job->parallel ? openmp->threads() : 1;
  i64 at = job->first, work = 0, arrivals = 0, turn = 0, before = 0;
  do {
    const i64 *wiring = chain->wiring + at;
    const struct call *call = chain->calls[wiring[0]];
    const i64 threads = least(call->threads, team), count = wiring[1];
    argument wired[count + 1];
    for (i64 n = 0; n < count; n++) wired[n].int64 = job->values[wiring[2 + 2 * n]].int64 + chain->offsets[wiring[3 + 2 * n]];
    const argument *arguments = count ? wired : job->values;
    char *scratch = job->scratch + self * chain->scratch_bytes;
    if (before > 1 || (before && threads > 1)) wait_for_all(job, arrivals += team);
    if (threads > 1) job->shares[self].taken[turn] = 0, turn ^= 1;
    if (threads > 1 && self < threads) run_shares(call, scratch, arguments, job->shares, turn, self, threads);
    else if (!self) call->run(call->sizes, scratch, arguments, 0, call->programs * call->in_turn);
    before = greatest(threads, 1), work += chain->works[wiring[0]], at += 2 + 2 * count;
  } while (at < chain->length && work < MOST_WORK);
  if (!self) job->end = at;
}

/* Begins at `first` in the wiring. Gives where to go on, or 0 at the end. */
i64 tdsl_run_chain(const struct chain *chain, char *scratch, const argument *values, i64 first) {
  const struct openmp *openmp = chain->calls[0]->openmp;
  struct share shares[chain->threads + 1];
  for (i64 n = 0; n < chain->threads; n++) shares[n].taken[1] = 0;
  struct job job = {chain, values, scratch, shares, first, 0, chain->threads > 1 && openmp->parallel};
  if (job.parallel) openmp->parallel(run_job, &job, chain->threads, 0);
  else run_job(&job);
  return job.end < chain->length ? job.end : 0;
}

SHARED void run_call(const struct call *call, char *scratch, const argument *arguments) {
  static const i64 wiring[2];
  tdsl_run_chain(&(struct chain){&call, wiring, 0, wiring, 2, call->threads, call->scratch_bytes}, scratch, arguments, 0);
}
