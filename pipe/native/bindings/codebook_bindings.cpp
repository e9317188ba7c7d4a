#include <nanobind/nanobind.h>

#include "bindings/codebook_bindings.h"

namespace nb = nanobind;

std::string read_codebook(const char* name) {
    const nb::object codebook = nb::module_::import_("pipe.formats.codebooks").attr("codebook")(name);
    const nb::bytes weights(codebook.attr("tobytes")());
    return {weights.c_str(), weights.size()};
}
