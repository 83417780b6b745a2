/* run_export LIBRARY STATE_BYTES A B BIAS OUT calls an exported library without TVM's runtime.
   The last four are files, which are changed in place. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct { void *barrier; int32_t size; } Team;

void *TVMBackendAllocWorkspace(int device, int id, uint64_t size) {
  return aligned_alloc(64, (size | 63) + 1);
}
int TVMBackendFreeWorkspace(int device, int id, void *memory) { return free(memory), 0; }
int TVMBackendParallelLaunch(int (*share)(int, Team *, void *), void *closure, int members) {
  Team team = {NULL, members};
  for (int member = 0; member < members; member++) {
    if (share(member, &team, closure)) return 1;
  }
  return 0;
}
void TVMFFIErrorSetRaisedFromCStr(void) { abort(); }
void TVMFFIErrorSetRaisedFromCStrParts(void) { abort(); }

static void provide(void *library, const char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}

int main(int count, char **words) {
  void *library = dlopen(words[1], RTLD_NOW), *arrays[4];
  if (!library) return fputs(dlerror(), stderr), 1;
  provide(library, "__TVMBackendAllocWorkspace", TVMBackendAllocWorkspace);
  provide(library, "__TVMBackendFreeWorkspace", TVMBackendFreeWorkspace);
  for (int i = 0; i < 4; i++) {
    int file = open(words[3 + i], O_RDWR);
    arrays[i] = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  }
  void *state = TVMBackendAllocWorkspace(1, 0, atoll(words[2]));
  int (*prepare)(void *, void *, void *, void *) = dlsym(library, "kernel_prepare");
  int (*run)(void *, void *, void *, void *, void *) = dlsym(library, "kernel_run");
  return prepare(state, arrays[0], arrays[1], arrays[2]) ||
         run(state, arrays[0], arrays[1], arrays[2], arrays[3]);
}
