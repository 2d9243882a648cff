#pragma once

// Everything is hidden but the little that the emulator's library links against.
#define BT_EXPORT __attribute__((visibility("default")))
