// Package state keeps files that many starts share, so that neither a crash
// nor a second writer leaves one half-written.
package state

import (
	"bytes"
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/shamaton/msgpack/v3"
	"golang.org/x/sys/unix"
)

// MkdirAll makes folders that everyone may enter, whatever the umask: a
// container's users are anyone to the host.
func MkdirAll(dir string) error {
	err := os.Mkdir(dir, 0o755)
	if errors.Is(err, fs.ErrNotExist) {
		if err = MkdirAll(filepath.Dir(dir)); err == nil {
			err = os.Mkdir(dir, 0o755)
		}
	}
	switch {
	case errors.Is(err, fs.ErrExist):
		return nil
	case err != nil:
		return err
	default:
		return os.Chmod(dir, 0o755)
	}
}

// Replace writes a file by renaming a finished sibling over it. It does not
// sync: use it for files that are written anew after a reboot.
func Replace(path string, content []byte, mode fs.FileMode) error {
	return ReplaceWith(path, func(file *os.File) error {
		_, err := file.Write(content)
		return errors.Join(err, file.Chmod(mode))
	})
}

// ReplaceWith is Replace for a file that fill writes.
func ReplaceWith(path string, fill func(*os.File) error) error {
	// Dir would clean the path, which changes where ".." after a link leads.
	dir, name := filepath.Split(path)
	file, err := os.CreateTemp(dir+".", "."+name+".")
	if err != nil {
		return err
	}
	if err = errors.Join(fill(file), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name()) // the first error is the one to report
	}
	return err
}

// Digest is a short name for facts of the host. It tells changes apart, and is
// no defence against anyone who chooses the text.
func Digest(text []byte) string {
	hash := fnv.New64a()
	hash.Write(text)
	return fmt.Sprintf("%016x", hash.Sum64())
}

// Recall reads what Remember wrote. A missing or damaged file is a cache miss.
// It is MessagePack because JSON took a tenth of a warm start's work.
func Recall[T any](path string) (value T, ok bool) {
	text, err := os.ReadFile(path)
	digest, body, _ := bytes.Cut(text, []byte("\n"))
	return value, err == nil && string(digest) == Digest(body) && msgpack.Unmarshal(body, &value) == nil
}

// Remember caches a value. A full or read-only disk only makes the next start
// slower, so it reports nothing.
func Remember[T any](path string, value T) {
	if body, err := msgpack.Marshal(value); err == nil && MkdirAll(filepath.Dir(path)) == nil {
		_ = Replace(path, append([]byte(Digest(body)+"\n"), body...), 0o644)
	}
}

// Lock makes starts take turns at slow work in dir, and reports whether this
// one has its turn. A holder that hangs must not stop the host, so after
// patience runs out the caller goes on without: its work must be safe unlocked.
func Lock(dir string, patience time.Duration) (unlock func(), held bool) {
	if MkdirAll(dir) != nil {
		return func() {}, false
	}
	// Whoever can open the file can hold the lock, so only its owner may.
	file, err := os.OpenFile(filepath.Join(dir, ".lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return func() {}, false
	}
	unlock = func() { file.Close() }
	for deadline := time.Now().Add(patience); ; time.Sleep(5 * time.Millisecond) {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			return unlock, err == nil
		}
	}
}
