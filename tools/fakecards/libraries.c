// cuBLAS and NCCL, far enough that torch takes their workspaces and buckets. Nothing is computed.
#include "cards.h"

// Defines a function that makes a handle.
#define MAKES(name) int name(void** handle) { *handle = malloc(1); return 0; }

MAKES(cublasCreate_v2) MAKES(cublasLtCreate)
MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatrixLayoutCreate) MAKES(cublasLtMatmulPreferenceCreate)
NOTHING(cublasDestroy_v2) NOTHING(cublasSetStream_v2) NOTHING(cublasSetWorkspace_v2) NOTHING(cublasSetMathMode)
NOTHING(cublasSgemm_v2) NOTHING(cublasSgemmStridedBatched) NOTHING(cublasGemmEx) NOTHING(cublasLtMatmul)
NOTHING(cublasLtMatmulDescSetAttribute) NOTHING(cublasLtMatrixLayoutSetAttribute)
NOTHING(cublasLtMatmulPreferenceSetAttribute) NOTHING(cublasLtMatmulDescDestroy) NOTHING(cublasLtMatrixLayoutDestroy)
NOTHING(cublasLtMatmulPreferenceDestroy)

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* algorithms, int* found) {
  *found = 1;
  return 0;
}

enum { NCCL_INT64 = 4 };
struct communicator { int ranks, rank; };

static struct communicator* new_communicator(int ranks, int rank) {
  struct communicator* made = malloc(sizeof *made);
  *made = (struct communicator){ranks, rank};
  return made;
}

int ncclCommInitAll(struct communicator** made, int ranks) {
  for (int rank = 0; rank < ranks; rank++) made[rank] = new_communicator(ranks, rank);
  return 0;
}

struct unique_id { char bytes[128]; };

int ncclCommInitRankConfig(struct communicator** made, int ranks, struct unique_id id, int rank) {
  *made = new_communicator(ranks, rank);
  return 0;
}

int ncclCommCount(struct communicator* communicator, int* ranks) { *ranks = communicator->ranks; return 0; }
int ncclCommUserRank(struct communicator* communicator, int* rank) { *rank = communicator->rank; return 0; }
int ncclCommGetAsyncError(struct communicator* communicator, int* error) { *error = 0; return 0; }

// DDP gathers each rank's number of parameters, as an int64. Here every rank seems to have sent the same.
int ncclAllGather(long* from, long* to, size_t count, int type, struct communicator* communicator) {
  for (int rank = 0; type == NCCL_INT64 && count == 1 && rank < communicator->ranks; rank++) to[rank] = *from;
  return 0;
}

// Torch 2.16 gathers it by a broadcast from each rank in turn.
int ncclBroadcast(long* from, long* to, size_t count, int type, int root, struct communicator* communicator) {
  static long sent, *received[CARDS];
  if (type != NCCL_INT64 || count != 1) return 0;
  received[root] = to;
  if (root == communicator->rank) sent = *from;
  for (int rank = 0; root == communicator->ranks - 1 && rank <= root; rank++) *received[rank] = sent;
  return 0;
}

NOTHING(ncclGetUniqueId) NOTHING(ncclGroupStart) NOTHING(ncclGroupEnd) NOTHING(ncclBcast)
NOTHING(ncclReduce) NOTHING(ncclAllReduce) NOTHING(ncclReduceScatter)
NOTHING(ncclCommDestroy) NOTHING(ncclCommAbort) NOTHING(ncclCommFinalize)
