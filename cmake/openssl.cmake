# OpenSSL is linked statically and hidden, because the shims live in processes that carry their own.
option(OUTBOARD_PACKAGED_OPENSSL "Link the packages' OpenSSL, from `scripts/setup openssl`, in place of the system's" OFF)
if(OUTBOARD_PACKAGED_OPENSSL)
  outboard_needs(openssl/lib/libssl.a openssl)
  set(OPENSSL_ROOT_DIR ${OUTBOARD_DEPS}/openssl)
endif()
foreach(found INCLUDE_DIR SSL_LIBRARY CRYPTO_LIBRARY)
  unset(OPENSSL_${found} CACHE) # so that the option can be changed
endforeach()
set(OPENSSL_USE_STATIC_LIBS ON)
find_package(OpenSSL 3.0 REQUIRED)
target_link_options(OpenSSL::Crypto INTERFACE LINKER:--gc-sections) # we call little of it
