/* Prints the nanoseconds of a parallel loop on the pool, inside a call: one that has nothing to do,
   and one whose shares wait for each other, so that every thread must take part. It follows pool.c. */
#include <stdio.h>
#include <stdlib.h>

enum { ROUNDS = 41, LOOPS = 2000 };
static atomic_long arrived;

static void do_nothing(void *closure, int share) { (void)closure, (void)share; }

static void meet(void *all, int share) {
  const long wanted = *(long *)all;
  (void)share;
  for (atomic_fetch_add(&arrived, 1); atomic_load(&arrived) < wanted;) continue;
}

static int compare(const void *a, const void *b) { return (int)(*(int64_t *)a - *(int64_t *)b); }

/* A round is cut short after a twentieth of a second, which it takes only on busy cores. */
static int64_t median(TunerTeam team, TunerBody *body) {
  int64_t rounds[ROUNDS];
  long all = 0;
  for (int round = 0; round < ROUNDS; round++) {
    const int64_t start = tuner_nanoseconds();
    int loops = 0;
    while (loops < LOOPS && (loops % 16 || tuner_nanoseconds() - start < 50000000)) {
      all += team.size;
      tuner_parallel_for(team, body, &all);
      loops++;
    }
    rounds[round] = (tuner_nanoseconds() - start) / loops;
  }
  qsort(rounds, ROUNDS, sizeof *rounds, compare);
  return rounds[ROUNDS / 2];
}

int main(int count, char **words) {
  const TunerTeam team = tuner_hire(count > 1 ? atoi(words[1]) : 2);
  const long empty = median(team, do_nothing), meeting = median(team, meet);
  printf("%d %ld %ld\n", team.size, empty, meeting);
  tuner_dismiss(team);
  return 0;
}
