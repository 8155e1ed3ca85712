// Finds the kernels in a code image. Like a real driver, it is given no size and trusts the offsets.
#include <elf.h>

#include <cstring>
#include <sstream>

#include "fake.h"

namespace {

template <typename Value>
Value at(const char* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// One declaration, such as ".param .u64 .ptr .align 1 x" or ".param .align 64 .b8 map[128]".
size_t declared_bytes(const std::string& declaration) {
  std::istringstream words(declaration);
  size_t bits = 0;
  for (std::string word; words >> word && bits == 0;)
    if (word.size() > 2 && word[0] == '.' && std::isdigit(word[2])) bits = std::stoul(word.substr(2));
  const size_t bracket = declaration.find('[');
  return bits / 8 * (bracket == std::string::npos ? 1 : std::stoul(declaration.substr(bracket + 1)));
}

Error read_ptx(const std::string& text, Module& module) {
  if (text.find(".target") == std::string::npos) return invalid_ptx;
  for (size_t entry = 0; (entry = text.find(".entry ", entry)) != std::string::npos;) {
    entry += std::strlen(".entry ");
    const size_t open = text.find('(', entry), close = text.find(')', entry);
    if (close == std::string::npos) return invalid_ptx;
    Kernel& kernel = module.kernels[text.substr(entry, open - entry)];
    std::istringstream declarations(text.substr(open + 1, close - open - 1));
    for (std::string declaration; std::getline(declarations, declaration, ',');)
      if (declared_bytes(declaration) > 0) kernel.parameter_bytes.push_back(declared_bytes(declaration));
  }
  return success;
}

// A cubin's .nv.info section is a list of records: format, attribute, and a length that format 4 follows with data.
void read_parameters(const char* info, size_t bytes, Kernel& kernel) {
  for (const char* record = info; record < info + bytes;
       record += 4 + (record[0] == 4 ? at<uint16_t>(record + 2) : 0)) {
    if (record[0] != 4 || record[1] != 0x17) continue;
    const size_t ordinal = at<uint16_t>(record + 8);
    kernel.parameter_bytes.resize(std::max(kernel.parameter_bytes.size(), ordinal + 1));
    kernel.parameter_bytes[ordinal] = at<uint32_t>(record + 12) >> 18;
  }
}

Error read_elf(const char* image, Module& module) {
  const auto header = at<Elf64_Ehdr>(image);
  if (header.e_machine != (hip ? EM_AMDGPU : EM_CUDA)) return invalid_image;
  auto section = [&](size_t index) { return at<Elf64_Shdr>(image + header.e_shoff + index * sizeof(Elf64_Shdr)); };
  for (size_t index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr found = section(index);
    const std::string name = image + section(header.e_shstrndx).sh_offset + found.sh_name;
    if (name.rfind(".nv.info.", 0) == 0)
      read_parameters(image + found.sh_offset, found.sh_size, module.kernels[name.substr(9)]);
    // From sm_90 on, the section also holds the kilobyte that the system reserves.
    if (name.rfind(".nv.shared.", 0) == 0 && name.find("reserved") == std::string::npos)
      module.kernels[name.substr(11)].static_smem_bytes =
          found.sh_size - (card().major >= 9 && found.sh_size >= 1024 ? 1024 : 0);
    if (!hip || found.sh_type != SHT_DYNSYM) continue;
    for (size_t offset = 0; offset < found.sh_size; offset += sizeof(Elf64_Sym)) {
      const auto symbol = at<Elf64_Sym>(image + found.sh_offset + offset);
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC)
        module.kernels[image + section(found.sh_link).sh_offset + symbol.st_name];
    }
  }
  return success;
}

}  // namespace

Error read_image(const char* image, Module& module) {
  if (std::strncmp(image, ELFMAG, SELFMAG) == 0) return read_elf(image, module);
  return hip ? invalid_image : read_ptx(image, module);
}
