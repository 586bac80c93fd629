// Command gpurun-runtime takes runc's command line. It gives a new container
// its GPUs or refuses it, and hands every command to the real runtime.
package main

import (
	"fmt"
	"os"
	"runtime"

	"github.com/gpurun/gpurun/hook"
)

// The runtime must replace the first thread: only that one has the signal that
// an engine asked to be sent if it dies.
func init() { runtime.LockOSThread() }

func main() {
	fmt.Fprintln(os.Stderr, hook.Message(hook.Wrap(os.Args[1:])))
	os.Exit(1)
}
