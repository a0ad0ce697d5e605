// The pretend machine, as the variables in README.md describe it. A card's number is its index in NVML.
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CARDS 4
#define MIB (1ull << 20)
// What the driver keeps for itself: NVML counts it in a card's total, and CUDA does not.
#define RESERVED (400 * MIB)

// Defines a function that succeeds and does nothing, whatever its arguments.
#define NOTHING(name) int name() { return 0; }

static inline const char* setting(const char* name, const char* otherwise) { return getenv(name) ?: otherwise; }
static inline int is_mig(void) { return getenv("FAKECARDS_MIG") != NULL; }
static inline size_t cuda_total(void) { return (is_mig() ? 4864 : 16384) * MIB; }

static inline void card_name(char* name, int as_instance) {
  sprintf(name, "%s%s", setting("FAKECARDS_NAME", "NVIDIA A10"), as_instance ? " MIG 1g.5gb" : "");
}

static inline void card_capability(int* major, int* minor) {
  sscanf(setting("FAKECARDS_CAPABILITY", "8.6"), "%d.%d", major, minor);
}

// The first byte of a UUID. The others are zero.
static inline int uuid_byte(int card, int as_instance) { return (as_instance ? 0xb0 : 0xa0) + card; }

static inline void card_uuid(char* text, int card, int as_instance) {
  sprintf(text, "%s-%02x000000-0000-0000-0000-000000000000", as_instance ? "MIG" : "GPU", uuid_byte(card, as_instance));
}
