/* Makes the kernels that TVM loads from now on run their parallel loops on our pool. It follows
   pool.c. A process that times kernels runs one at a time, so it keeps one team for good. */

int TVMFFIEnvModRegisterContextSymbol(const char *name, void *symbol);

static TunerTeam tuner_team;
static int tuner_threads;

static int tuner_launch(TunerLambda *lambda, void *closure, int shares) {
  if (!tuner_team.size) tuner_team = tuner_hire(tuner_threads);
  TunerLoop loop = {lambda, closure, {NULL, tuner_team.size}, 0};
  (void)shares;
  tuner_parallel_for(tuner_team, tuner_run_share, &loop);
  return -atomic_load(&loop.has_failed);
}

int tuner_adopt_pool(int threads) {
  tuner_threads = threads;
  return TVMFFIEnvModRegisterContextSymbol("__TVMBackendParallelLaunch", (void *)tuner_launch);
}
