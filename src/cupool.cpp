// The whole library, for a build without CMake.

// NOLINTBEGIN(bugprone-suspicious-include)
#include "parts/pools.cpp"
#include "parts/sharing.cpp"
// NOLINTEND(bugprone-suspicious-include)
