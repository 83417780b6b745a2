/* The least that an RPC server can be: TVM's runtime, a folder, and a way to load a file from it.
   It has no Python, no random fill, no LLVM to name its CPU, and not even the runtime's timer. */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#define BYTES(text) (&(TVMFFIByteArray){text, strlen(text)})

static int call(const char *name, TVMFFIAny argument, TVMFFIAny *result) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionGetGlobal(BYTES(name), &function);
  return TVMFFIFunctionCall(function, &argument, 1, result);
}

static int work_path(void *self, const TVMFFIAny *in, int32_t count, TVMFFIAny *out) {
  const char *name = in->type_index == kTVMFFIRawStr     ? in->v_c_str
                     : in->type_index == kTVMFFISmallStr ? in->v_bytes
                     : ((TVMFFIByteArray *)(in->v_obj + 1))->data;
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("TMPDIR"), name);
  return TVMFFIStringFromByteArray(BYTES(path), out);
}

static int load_module(void *self, const TVMFFIAny *in, int32_t count, TVMFFIAny *out) {
  TVMFFIAny path = {0};
  return work_path(self, in, count, &path) || call("ffi.ModuleLoadFromFile", path, out) ? -1 : 0;
}

static void offer(const char *name, TVMFFISafeCallType body) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionCreate(NULL, body, NULL, &function);
  TVMFFIFunctionSetGlobal(BYTES(name), function, 1);
}

static void serve(int client) {
  int32_t head[2];
  char key[256];
  if (recv(client, head, sizeof head, MSG_WAITALL) != sizeof head || head[1] > 256) return;
  recv(client, key, head[1], MSG_WAITALL);
  send(client, (int32_t[]){head[0], 0}, sizeof head, 0);
  call("rpc.ServerLoop", (TVMFFIAny){kTVMFFIInt, .v_int64 = client}, &(TVMFFIAny){0});
}

int main(int count, char **words) {
  struct sockaddr_in place = {AF_INET, htons(atoi(words[1])), {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
  if (bind(listener, (struct sockaddr *)&place, sizeof place) || listen(listener, 8)) return 1;
  offer("tvm.rpc.server.workpath", work_path);
  offer("tvm.rpc.server.load_module", load_module);
  const char *helpers[] = {"runtime.RPCTimeEvaluator", "tvm.rpc.server.remove"};
  for (int i = 0; i < 2; i++) {
    call("ffi.FunctionRemoveGlobal", (TVMFFIAny){kTVMFFIRawStr, .v_c_str = helpers[i]}, &(TVMFFIAny){0});
  }
  for (;;) {
    int client = accept(listener, NULL, NULL);
    if (fork() == 0) {
      close(listener);
      serve(client);
      _exit(0);
    }
    close(client);
    wait(NULL);
  }
}
