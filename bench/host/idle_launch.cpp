// In place of csrc/cuda/launch.cu: the extension's real bindings, with launches that only count.
#include "launch.h"

extern "C" {
long prepare_launches, project_launches;
}

namespace dudley {

void launch(const Batch<PrepareJob>&, int, Address) { ++prepare_launches; }
void launch(const Batch<ProjectJob>&, int, Address) { ++project_launches; }
std::string probe(int) { return ""; }

}  // namespace dudley
