// Random numbers and digests.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace outboard {

using Problem = std::runtime_error;

constexpr uint32_t kNonceBytes = 32, kProofBytes = 32;

// OpenSSL's, which ssh and Python need too. It is kept apart from any that the program has.
class Crypto {
 public:
  Crypto() {
    for (const char* name : {"libcrypto.so.3", "libcrypto.so.4", "libcrypto.so.1.1"})
      if (!library_) library_ = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    if (!library_)
      throw Problem(
          "OpenSSL's libcrypto is missing. Install it, as with `sudo apt install openssl`.");
  }

  std::string nonce() const {
    std::string bytes(kNonceBytes, 0);
    if (find<int(void*, int)>("RAND_bytes")(bytes.data(), bytes.size()) != 1)
      throw Problem("OpenSSL gave no random numbers.");
    return bytes;
  }

  std::string hmac(const std::string& key, const std::string& text) const {
    using Hmac = void*(const void*, const void*, int, const void*, size_t, void*, unsigned*);
    std::string digest(kProofBytes, 0);
    if (!find<Hmac>("HMAC")(find<const void*()>("EVP_sha256")(), key.data(), key.size(),
                            text.data(), text.size(), digest.data(), nullptr))
      throw Problem("OpenSSL has no HMAC with SHA-256.");
    return digest;
  }

  std::string sha256(std::string_view bytes) const {
    std::string digest(kProofBytes, 0);
    find<void*(const void*, size_t, void*)>("SHA256")(bytes.data(), bytes.size(), digest.data());
    return digest;
  }

  bool are_equal(const std::string& one, const std::string& other) const {
    const auto compare = find<int(const void*, const void*, size_t)>("CRYPTO_memcmp");
    return compare(one.data(), other.data(), kProofBytes) == 0;
  }

 private:
  template <typename Function>
  Function* find(const char* name) const {
    if (void* found = dlsym(library_, name)) return reinterpret_cast<Function*>(found);
    throw Problem(std::string("OpenSSL's libcrypto lacks ") + name + ".");
  }

  void* library_ = nullptr;
};

}  // namespace outboard
