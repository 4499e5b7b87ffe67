// 2D and 3D copies honour pitches and offsets and leave host padding alone,
// and a texture over a 3D array returns the copied elements.
#include "check.h"

const int W = 37, H = 11, D = 5, HW = 50, HH = 14, HD = 7; // the box, and the larger host volume
const int X = 3, Y = 2, Z = 1;                             // where the box lies in that volume
const uint32_t PAD = 0xeeeeeeee;
static uint32_t src[HD][HH][HW], dst[HD][HH][HW];

__global__ void sample(cudaTextureObject_t tex, cudaPitchedPtr out)
{
    int x = threadIdx.x, y = blockIdx.x, z = blockIdx.y;
    uint32_t *row = (uint32_t *)((char *)out.ptr + (z * out.ysize + y) * out.pitch);
    row[x] = tex3D<uint32_t>(tex, x + 0.5f, y + 0.5f, z + 0.5f) + 1;
}

static void expect_box(int depth, uint32_t plus, const char *what)
{
    for (int z = 0; z < HD; z++)
        for (int y = 0; y < HH; y++)
            for (int x = 0; x < HW; x++) {
                bool inside = x >= X && x < X + W && y >= Y && y < Y + H && z >= Z && z < Z + depth;
                uint32_t want = inside ? src[z][y][x] + plus : PAD;
                REQUIRE(dst[z][y][x] == want, "%s: (%d,%d,%d) is %08x, expected %08x", what, x, y, z, dst[z][y][x],
                        want);
            }
}

int main()
{
    host_fill((uint32_t *)src, HD * HH * HW, 1);
    memset(dst, 0xee, sizeof dst);
    void *plane;
    size_t pitch;
    OK(cudaMallocPitch(&plane, &pitch, W * 4, H));
    OK(cudaMemcpy2D(plane, pitch, &src[Z][Y][X], HW * 4, W * 4, H, cudaMemcpyHostToDevice));
    OK(cudaMemcpy2DAsync(&dst[Z][Y][X], HW * 4, plane, pitch, W * 4, H, cudaMemcpyDefault));
    OK(cudaDeviceSynchronize());
    expect_box(1, 0, "2D copy");

    cudaArray_t array;
    cudaChannelFormatDesc format = cudaCreateChannelDesc<uint32_t>();
    OK(cudaMalloc3DArray(&array, &format, make_cudaExtent(W, H, D)));
    cudaMemcpy3DParms up = {}, down = {};
    up.srcPtr = make_cudaPitchedPtr(&src[0][0][X], HW * 4, HW, HH);
    up.srcPos = make_cudaPos(0, Y, Z);
    up.dstArray = array;
    up.extent = make_cudaExtent(W, H, D);
    up.kind = cudaMemcpyHostToDevice;
    OK(cudaMemcpy3D(&up));
    cudaResourceDesc resource = {};
    resource.resType = cudaResourceTypeArray;
    resource.res.array.array = array;
    cudaTextureDesc sampling = {};
    for (auto &mode : sampling.addressMode)
        mode = cudaAddressModeClamp;
    cudaTextureObject_t tex;
    OK(cudaCreateTextureObject(&tex, &resource, &sampling, nullptr));
    down.extent = make_cudaExtent(W * 4, H, D);
    OK(cudaMalloc3D(&down.srcPtr, down.extent));
    sample<<<dim3(H, D), W>>>(tex, down.srcPtr);
    down.dstPtr = make_cudaPitchedPtr(dst, HW * 4, HW, HH);
    down.dstPos = make_cudaPos(X * 4, Y, Z);
    down.kind = cudaMemcpyDeviceToHost;
    OK(cudaMemcpy3D(&down));
    expect_box(D, 1, "3D copy and texture");
    return pass();
}
