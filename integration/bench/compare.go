package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// A trial does the work once, checks it, and returns how long the work took.
type trial func() time.Duration

// timed is a trial that times all of f.
func timed(f func()) trial {
	return func() time.Duration {
		started := time.Now()
		f()
		return time.Since(started)
	}
}

// header starts a table for compare. floor names that column, if the table has it.
func (b *bench) header(title, baseline string, floor ...string) {
	columns, ratios := []string{title, "Rounds", baseline, "gpurun adds"}, []string{"Toolkit adds", "Ratio"}
	for _, name := range floor {
		columns, ratios = append(columns, name+" adds"), append(ratios, name+"'s ratio")
	}
	if b.peer != "" {
		columns = append(columns, ratios...)
	}
	printHeader(columns...)
}

func printHeader(columns ...string) {
	fmt.Println()
	printRow(columns...)
	fmt.Println(strings.Repeat("|---", len(columns)) + "|")
}

func printRow(cells ...string) { fmt.Println("|", strings.Join(cells, " | "), "|") }

// compare prints one row. peer may be nil. floor is for a table with that column.
func (b *bench) compare(name string, rounds int, bare, gpurun, peer trial, floor ...trial) {
	if !b.only.MatchString(name) {
		return
	}
	trials := append([]trial{bare, gpurun}, floor...)
	own := len(trials)
	if peer != nil && b.peer != "" {
		trials = append(trials, peer)
	}
	results := measure(rounds, trials...)
	cells := []string{name, fmt.Sprint(max(rounds, fewestRounds)), results[0].String()}
	for _, result := range results[1:] {
		cells = append(cells, result.minus(results[0]).String())
	}
	if len(results) > own {
		for _, result := range results[1:own] {
			cells = append(cells, fmt.Sprintf("%.3f", result.minus(results[0]).mean/results[own].minus(results[0]).mean))
		}
	} else if b.peer != "" {
		cells = append(cells, make([]string, own)...)
	}
	printRow(cells...)
}

const fewestRounds = 5

// measure runs the trials in a new order each round, so that drift in the
// machine falls on all alike. One round before them fills the caches.
func measure(rounds int, trials ...trial) []estimate {
	samples := make([][]float64, len(trials))
	for round := range max(rounds, fewestRounds) + 1 {
		for _, i := range rand.Perm(len(trials)) {
			if took := trials[i](); round > 0 {
				samples[i] = append(samples[i], took.Seconds()*1000)
			}
		}
	}
	estimates := make([]estimate, len(trials))
	for i := range trials {
		estimates[i] = trimmedMean(samples[i])
	}
	return estimates
}

// An estimate is a mean in milliseconds, with its standard error.
type estimate struct{ mean, spread float64 }

func (e estimate) String() string { return fmt.Sprintf("%.1f ± %.1f ms", e.mean, e.spread) }

func (e estimate) minus(other estimate) estimate {
	return estimate{e.mean - other.mean, math.Hypot(e.spread, other.spread)}
}

// trimmedMean leaves out a tenth at each end. Its error comes from the samples
// with those tenths clamped instead.
func trimmedMean(samples []float64) estimate {
	slices.Sort(samples)
	kept := samples[len(samples)/10 : len(samples)-len(samples)/10]
	var sum, squares float64
	for _, sample := range kept {
		sum += sample
	}
	mean := sum / float64(len(kept))
	for _, sample := range samples {
		squares += math.Pow(min(max(sample, kept[0]), kept[len(kept)-1])-mean, 2)
	}
	return estimate{mean, math.Sqrt(squares / float64(len(kept)*(len(kept)-1)))}
}
