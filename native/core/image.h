// Drivers take a code image without its size and trust the offsets in it, so a truncated one must stop here.
#pragma once

#include <string_view>

#include "core/driver.h"

namespace kirigemm {

// Accepts a cubin, a fat binary or PTX for CUDA, and a code object or an offload bundle for HIP.
Status check_image(std::string_view image, Vendor vendor);

// False only if the image surely has no global variables, so that a used copy of it is as good as a fresh one.
bool may_hold_state(std::string_view image);

}  // namespace kirigemm
