// USR1, TERM and INT ask a run to save and stop.
#pragma once

#include <string>

namespace vit {

// From now on they are only noted, except for a second INT. Call it first, so that none is lost while MPI starts.
void catch_stop_signals();

// For a command with nothing to save: they end the process again, and one that was noted does so now.
void release_stop_signals();

// The start-up line that says how to stop a run without losing its work.
std::string how_to_stop();

bool must_stop_at_once();                  // whether TERM or INT has come
int noted_stop_signal();                   // 0 if none has come
const char* stop_signal_name(int signal);  // null for 0

}  // namespace vit
