# The part of BoringSSL that TLS without certificates needs, from the source in SOURCE, which comes with no build files.
cmake_minimum_required(VERSION 3.22)
project(boringssl LANGUAGES CXX ASM)

file(GLOB_RECURSE sources ${SOURCE}/ssl/*.cc ${SOURCE}/crypto/*.cc ${SOURCE}/gen/crypto/*.cc)
list(FILTER sources EXCLUDE REGEX "_test[.]cc$|/(ssl_x509|ssl_file|bio_ssl|connect|socket|socket_helper|test_[a-z_]*)[.]cc$")
list(FILTER sources EXCLUDE REGEX "bazel/.*/(test|x509|asn1|pem|pkcs7|pkcs8|cms|conf|trust_token|slhdsa|hrss|blake2|dsa)/")
file(STRINGS record_path.cc included REGEX "^#include .*[.]cc.$")
list(TRANSFORM included REPLACE "^#include .(.*).$" "${SOURCE}/\\1")
list(REMOVE_ITEM sources ${included})
# Each of these is empty on another processor.
file(GLOB assembly ${SOURCE}/gen/bcm/*-linux.S ${SOURCE}/gen/crypto/*-linux.S ${SOURCE}/third_party/fiat/asm/*.S)
add_library(boringssl STATIC record_path.cc ${sources} ${assembly})
target_include_directories(boringssl PRIVATE ${SOURCE}/include ${SOURCE})
target_compile_definitions(boringssl PRIVATE BORINGSSL_IMPLEMENTATION NDEBUG)
target_compile_options(
  boringssl PRIVATE -O2 -w -fPIC -ffile-prefix-map=${SOURCE}=boringssl -Wa,--noexecstack
  "$<$<COMPILE_LANGUAGE:CXX>:-std=gnu++17;-fvisibility=hidden;-fno-strict-aliasing;-fno-exceptions;-fno-rtti>"
  "$<$<COMPILE_LANGUAGE:CXX>:-fsized-deallocation;-ffunction-sections;-fdata-sections;-fno-plt>")

# A few large units compile many times faster than the files one by one.
function(group name pattern)
  set(members ${sources})
  list(FILTER members INCLUDE REGEX ${pattern})
  set_source_files_properties(${members} PROPERTIES UNITY_GROUP "${name}")
endfunction()
set_target_properties(boringssl PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
group(crypto "bazel/(gen/)?crypto/")
group(handshake "bazel/ssl/")
# These have private names that others use too.
group(apart "/(handshake_server|p_mlkem|ecdsa_asn1|rsa_asn1)[.]cc$")
group(further_apart "/(ssl_session|tls13_client)[.]cc$")

# All that it would take from the C++ library, and it calls neither.
add_custom_command(TARGET boringssl POST_BUILD COMMAND ${CMAKE_OBJCOPY} --redefine-sym _ZdlPvm=free
                                                       --redefine-sym __cxa_pure_virtual=abort $<TARGET_FILE:boringssl>)

file(GLOB_RECURSE parts ${SOURCE}/crypto/*.inc ${SOURCE}/include/*.h)
foreach(file ${sources} ${included} ${parts})
  file(STRINGS ${file} lines LIMIT_INPUT 600 REGEX "^// Copyright")
  list(APPEND owners ${lines})
endforeach()
list(TRANSFORM owners REPLACE "^// Copyright (\\([cC]\\) )?[-0-9, ]*" "Copyright ")
list(REMOVE_DUPLICATES owners)
list(JOIN owners "\n" owners)
file(READ ${PROJECT_SOURCE_DIR}/../../LICENSE apache)
file(WRITE ${PROJECT_BINARY_DIR}/notice "BoringSSL, with code from Fiat Cryptography\n\n${owners}\n${apache}")

install(TARGETS boringssl DESTINATION .)
install(DIRECTORY ${SOURCE}/include/openssl DESTINATION include)
install(FILES ${PROJECT_BINARY_DIR}/notice DESTINATION .)
