#pragma once

// Everything is hidden but the little that the emulator's library, and those of users' ops, link against.
#define BT_EXPORT __attribute__((visibility("default")))
