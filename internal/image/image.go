// Package image works out how a container's programs come to find the driver:
// where it is mounted, and which loader entries and links lead there. It only
// reads the image; what it would write is data.
//
// Whatever is written outlives the container in a commit or build, so it only
// ever points into the mounted folder, and is inert without it.
package image

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"syscall"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpurun/gpurun/internal/driver"
	"github.com/gpurun/gpurun/policy"
)

const (
	// DriverDir is where the driver is mounted. It is not /usr/local/nvidia,
	// which CUDA images put in LD_LIBRARY_PATH, ahead of forward compatibility.
	DriverDir = "/usr/lib/gpurun"
	// spareDriverDir serves where that mount point cannot be made. Engines
	// give a container a writable /dev.
	spareDriverDir = "/dev/gpurun"
)

// InDriverDir reports whether a path in a container leads into the driver's folder.
func InDriverDir(path string) bool { return within(path, DriverDir) || within(path, spareDriverDir) }

// Files is a view of a hostile image. Paths are the container's, and links
// resolve as they would there.
type Files interface {
	// Type returns the type bits of a path, without following its last link.
	Type(untrustedPath string) (mode fs.FileMode, exists bool)
	// Target returns the path at which a link ends, or "" if it leads nowhere.
	Target(untrustedLink string) string
	// Open opens a regular file, and nothing else.
	Open(untrustedPath string) (File, error)
	// List returns up to limit names in a folder.
	List(untrustedPath string, limit int) ([]string, error)
}

// A File is an open regular file.
type File interface {
	io.ReaderAt
	io.Closer
	Size() int64
}

// A Container is an image with what the engine puts on top of it.
type Container struct {
	Files Files
	// Writable is true if the container's own layer can be written, which is
	// usual even for a root that the runtime then makes read-only.
	Writable bool
	Mounts   []specs.Mount
	Env      policy.Env
	// NoPrecautions leaves Env alone unless the driver is seen to lose. It is for
	// where Env cannot be changed, or a change would last into a committed image.
	NoPrecautions bool
}

// An Edit changes one path in the container's layer.
type Edit struct {
	Path string
	// Content makes it a file, Target a link, and IsDir a folder. With none, it
	// is removed if it is a link into the driver's folder.
	Content []byte
	Target  string
	IsDir   bool
}

// A Delivery is what one image needs to use a set of driver files.
type Delivery struct {
	// Dir is where the staged driver must be mounted.
	Dir   string
	Edits []Edit
	Env   []policy.Setting
	// LoaderCache, if set, must be mounted at LoaderCachePath.
	LoaderCache []byte
	// Compat says why the image's own libcuda wins or loses, if it has one.
	Compat string
	// Shadow says what in LD_LIBRARY_PATH would have hidden the driver, if anything.
	Shadow   string
	Warnings []string
}

type planner struct {
	Container
	set driver.Set
	out Delivery
	// mountPlaces are the mounts' destinations with every link followed.
	mountPlaces []string
	// targets holds where the links that were followed lead.
	targets map[string]string
}

// Plan works out the delivery of a set into a container.
func Plan(c Container, set driver.Set, host policy.Host, grant policy.Grant) (Delivery, error) {
	p := planner{Container: c, set: set, targets: map[string]string{}}
	p.out.Dir = spareDriverDir
	if p.CanMountAt(DriverDir) {
		p.out.Dir = DriverDir
	}
	var compat []string
	if grant.Capabilities.HasAny(policy.RunsCUDA) {
		compat = p.chooseCompat(host, grant)
	}
	links := p.links()
	if err := p.planLoader(compat, links); err != nil {
		return Delivery{}, err
	}
	p.planLinks(links)
	// In a user namespace, the runtime cannot make a mount point in an image
	// that the container's root user does not own.
	if p.out.Dir == DriverDir && p.canWrite(DriverDir) {
		p.out.Edits = append(p.out.Edits, Edit{Path: DriverDir, IsDir: true})
	}
	return p.out, nil
}

// Read returns a file of the image, or nil if there is none.
func (c Container) Read(path string, limit int64) ([]byte, error) {
	file, err := c.Files.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, Refuse(path, err)
	}
	defer file.Close()
	if file.Size() > limit {
		return nil, Refuse(path, pastLimit(limit))
	}
	content := make([]byte, file.Size())
	if _, err := file.ReadAt(content, 0); err != nil && len(content) > 0 {
		return nil, Refuse(path, err)
	}
	return content, nil
}

func pastLimit(limit int64) error { return fmt.Errorf("it is past the limit of %d MiB", limit>>20) }

// Refuse blames a path of the image.
func Refuse(path string, cause error) error {
	// The system's own text would repeat the path, unquoted.
	if errno, ok := errors.AsType[syscall.Errno](cause); ok {
		cause = errno
	}
	return policy.Refuse(policy.CauseImage, "cannot use the image's %s: %v", policy.Plain(path), cause).
		WithFix("mend or remove that path in the image, or set %s=void to run without a GPU", policy.VisibleDevices)
}
