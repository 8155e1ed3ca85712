#include "core/image.h"

#include <elf.h>

#include <cctype>
#include <cstring>

namespace kirigemm {
namespace {

constexpr int machine_cuda = 190, machine_amdgpu = 224;
constexpr std::string_view fatbin_magic = "\x50\xed\x55\xba", bundle_magic = "__CLANG_OFFLOAD_BUNDLE__";

bool begins(std::string_view image, std::string_view magic) { return image.substr(0, magic.size()) == magic; }

bool holds(std::string_view image, uint64_t offset, uint64_t bytes) {
  return offset <= image.size() && bytes <= image.size() - offset;
}

template <typename Record>
bool read(std::string_view image, uint64_t offset, Record& record) {
  if (!holds(image, offset, sizeof record)) return false;
  std::memcpy(&record, image.data() + offset, sizeof record);
  return true;
}

bool whole_elf(std::string_view image, Elf64_Ehdr& header) {
  if (!read(image, 0, header) || header.e_ident[EI_CLASS] != ELFCLASS64) return false;
  if (header.e_shentsize != sizeof(Elf64_Shdr) || header.e_shstrndx >= header.e_shnum) return false;
  if (!holds(image, header.e_phoff, uint64_t{header.e_phnum} * header.e_phentsize)) return false;
  for (uint64_t index = 0; index < header.e_shnum; ++index) {
    Elf64_Shdr section;
    if (!read(image, header.e_shoff + index * sizeof section, section)) return false;
    // The vendors' own section types include some that, like NOBITS, take no room in the file.
    const bool stored = section.sh_type != SHT_NOBITS && section.sh_type < SHT_LOOS;
    if (stored && !holds(image, section.sh_offset, section.sh_size)) return false;
  }
  return true;
}

bool whole_fatbin(std::string_view image) {
  struct {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t payload_bytes;
  } header;
  return read(image, 0, header) && holds(image, header.header_bytes, header.payload_bytes);
}

bool whole_bundle(std::string_view image) {
  uint64_t entries = 0, position = bundle_magic.size() + sizeof entries;
  if (!read(image, bundle_magic.size(), entries)) return false;
  for (; entries > 0; --entries) {
    struct {
      uint64_t offset, bytes, name_bytes;
    } entry;
    if (!read(image, position, entry) || !holds(image, entry.offset, entry.bytes)) return false;
    if (!holds(image, position + sizeof entry, entry.name_bytes)) return false;
    position += sizeof entry + entry.name_bytes;
  }
  return true;
}

}  // namespace

Status check_image(std::string_view image, Vendor vendor) {
  if (image.empty()) return failure(Code::invalid_argument, "the image is empty");
  bool whole = true, for_cuda = true;
  if (begins(image, ELFMAG)) {
    Elf64_Ehdr header{};
    whole = whole_elf(image, header);
    for_cuda = header.e_machine == machine_cuda;
    if (whole && !for_cuda && header.e_machine != machine_amdgpu)
      return failure(Code::invalid_argument, "the image is an ELF file, but not for a GPU");
  } else if (begins(image, fatbin_magic)) {
    whole = whole_fatbin(image);
  } else if (begins(image, bundle_magic) || begins(image, "CCOB")) {  // CCOB is a compressed bundle
    whole = begins(image, "CCOB") || whole_bundle(image);
    for_cuda = false;
  } else if (image.substr(0, image.find('\0')).find(".version") == std::string_view::npos) {
    return failure(Code::invalid_argument, "the image is corrupt: it is no cubin, fat binary, PTX or AMD code object");
  }
  if (!whole)
    return failure(Code::invalid_argument, "the image is truncated or corrupt: its headers do not fit its ",
                   image.size(), " bytes");
  if (for_cuda != (vendor == Vendor::cuda))
    return failure(Code::invalid_argument, "the image is for ", for_cuda ? "NVIDIA" : "AMD",
                   " GPUs, but the back end is ", for_cuda ? "hip" : "cuda", " (KIRIGEMM_BACKEND chooses it)");
  return {};
}

bool may_hold_state(std::string_view image) {
  auto has = [&](std::string_view part) { return image.find(part) != std::string_view::npos; };
  if (begins(image, ELFMAG)) return has(".nv.global") || has(".data") || has(".bss");
  if (begins(image, fatbin_magic) || begins(image, bundle_magic) || begins(image, "CCOB")) return true;
  // In PTX an instruction's `.global` follows a letter, and a variable's does not.
  for (size_t at = 0; (at = image.find(".global", at)) != std::string_view::npos; ++at)
    if (at == 0 || !std::isalnum(static_cast<unsigned char>(image[at - 1]))) return true;
  return false;
}

}  // namespace kirigemm
