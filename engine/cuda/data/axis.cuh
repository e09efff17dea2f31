// A window along one axis. The integer type `Size` is defined before this.
struct Axis {
    Size size, out, kernel, stride, dilation, before;

    // The input position that an output reads through a tap, or -1.
    __device__ Size source(Size output, Size tap, bool transposed) const {
        Size position = output * stride - before + tap * dilation;
        if (transposed) {
            const Size reach = output + before - tap * dilation;
            position = reach >= 0 && reach % stride == 0 ? reach / stride : -1;
        }
        return position >= 0 && position < size ? position : -1;
    }
};
