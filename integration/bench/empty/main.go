// Empty is the least wrapper that Go can make: it only becomes the runtime.
package main

import (
	"os"
	"syscall"
)

func main() {
	runtime := os.Getenv("RUNTIME")
	panic(syscall.Exec(runtime, append([]string{runtime}, os.Args[1:]...), os.Environ()))
}
