// Sharing between processes. A program that shares nothing links none of it.

// NOLINTBEGIN(bugprone-suspicious-include)
#include "../ipc/buffer.cpp"
#include "../ipc/channel.cpp"
#include "../ipc/handles.cpp"
// NOLINTEND(bugprone-suspicious-include)
