// NVML. A handle is its card's number plus one; a MIG instance's has INSTANCE added.
#include "cards.h"

#define INSTANCE 0x100
enum { NO_PERMISSION = 4, NOT_FOUND = 6 };
enum { P2P_OK = 0, P2P_NOT_SUPPORTED = 5, P2P_OVER_NVLINK = 2 };

struct memory { unsigned version; size_t total, reserved, free, used; };

static int card_of(long handle) { return handle % INSTANCE - 1; }
static int is_listed(const char* variable, long handle) { return !!strchr(setting(variable, ""), '0' + card_of(handle)); }

NOTHING(nvmlInit) NOTHING(nvmlInit_v2) NOTHING(nvmlInitWithFlags) NOTHING(nvmlShutdown)

// Torch's allocator looks these up, and calls some for its out-of-memory message.
NOTHING(nvmlDeviceGetHandleByPciBusId_v2) NOTHING(nvmlSystemGetCudaDriverVersion_v2)
NOTHING(nvmlDeviceGetNvLinkRemoteDeviceType) NOTHING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
NOTHING(nvmlDeviceGetGpuFabricInfoV)
int nvmlDeviceGetComputeRunningProcesses(long handle, unsigned* count) { *count = 0; return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) { *count = CARDS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned card, long* handle) { *handle = card + 1; return 0; }
int nvmlDeviceGetUUID(long handle, char* text) { card_uuid(text, card_of(handle), handle > INSTANCE); return 0; }
int nvmlDeviceGetName(long handle, char* name) { card_name(name, handle > INSTANCE); return 0; }
int nvmlDeviceGetCudaComputeCapability(long handle, int* major, int* minor) { card_capability(major, minor); return 0; }
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned* count) { *count = 0; return 0; }
int nvmlDeviceGetGraphicsRunningProcesses_v3(long handle, unsigned* count) { *count = 0; return 0; }

int nvmlDeviceGetMemoryInfo_v2(long handle, struct memory* memory) {
  if (is_mig() && handle < INSTANCE) return NO_PERMISSION;
  size_t used = is_listed("FAKECARDS_BUSY", handle) ? cuda_total() / 8 * 7 : 0, reserved = is_mig() ? 0 : RESERVED;
  *memory = (struct memory){memory->version, cuda_total() + reserved, reserved, cuda_total() - used, used};
  return 0;
}

int nvmlDeviceGetP2PStatus(long first, long second, int kind, int* status) {
  int is_linked = is_listed("FAKECARDS_NVLINK", first) && is_listed("FAKECARDS_NVLINK", second);
  *status = kind == P2P_OVER_NVLINK && is_linked ? P2P_OK : P2P_NOT_SUPPORTED;
  return 0;
}

int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned* count) { *count = 7; return 0; }

// Of a card's seven places, only the first has an instance.
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned place, long* instance) {
  *instance = handle + INSTANCE;
  return is_mig() && place == 0 ? 0 : NOT_FOUND;
}
